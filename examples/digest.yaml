# For a digest every night, have cron run: perdure run digest
format: 1
name: digest
description: Sums up what is new in a JSON Feed, for at most 10 cents.

inputs:
  feed: {type: string, default: "https://www.jsonfeed.org/feed.json"}

settings:
  budget: 10
  on_budget: fail           # An item that the budget does not cover is left for the next night.

nodes:
  fetch:
    block: http.request
    from: {url: inputs.feed}

  items:
    block: flow.each
    with: {graph: note, on_item_error: skip, concurrency: 4}
    from: {items: fetch.body.items}

  notes:
    block: text.template
    with:
      template: "{% for item in items if item.note is defined %}- {{ item.note }}\n{% endfor %}"
    from: {values.items: items.results}

  news:
    block: flow.if
    with: {op: "!=", right: ""}
    from: {left: notes.text}

  write:
    block: ai.generate
    reserve: 2              # The items cannot spend these.
    with:
      model: openai/gpt-5-mini
      system: Write a short digest of these notes, with the most important first.
      max_tokens: 2000
    from: {prompt: news.then}

outputs:
  digest: write.text
  left_out: items.failures

graphs:
  note:
    inputs: {item: object}
    nodes:
      unseen:
        block: store.seen
        with: {ttl: 90d}
        from: {key: inputs.item.id, value: inputs.item}
        undo:               # If the next step fails, the item counts as new again.
          block: store.delete
          from: {key: unseen.inputs.key}
      gist:
        block: ai.generate
        with:
          model: openai/gpt-5-mini
          prompt: "Give this item's point in one sentence, followed by its URL: {{ item | tojson | truncate(6000) }}"
          max_tokens: 1000
        from: {values.item: unseen.new}
    outputs: {note: gist.text}
