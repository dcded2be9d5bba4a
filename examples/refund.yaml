format: 1
name: refund
description: >-
  A model reads a ticket, a manager approves any refund above the limit, and the shop is paid once.
  Needs the credentials "openai" and "shop", and your shop's address in place of shop.example.

inputs:
  ticket: string
  limit: {type: number, default: 20}

nodes:
  triage:
    block: ai.extract
    with:
      model: openai/gpt-5-mini
      prompt: "What does this customer want refunded? {{ ticket }}"
      fields: {order: string, amount: number}
    from: {values.ticket: inputs.ticket}

  large:
    block: flow.if
    with: {op: ">"}
    from: {left: triage.data.amount, right: inputs.limit, value: triage.data}

  manager:
    block: human.approve
    with: {title: "Refund?", editable: true, timeout: 3d}
    from: {data: large.then}

  pay:
    block: http.request
    credential: shop
    with: {method: POST, url: "https://shop.example/refunds", idempotent: true}
    from: {body: [large.else, manager.approved]}
    retry: {attempts: 5}

outputs:
  receipt: pay.body
