format: 1
name: expenses
description: Checks each row of an expenses CSV against a policy, and writes a report. Needs no API key.

inputs:
  expenses: {type: file, default: expenses.csv}   # your own: -i expenses=PATH
  limit: {type: number, default: 500, description: The most that one expense may be.}
  receipt_above: {type: number, default: 25, description: Larger expenses need a receipt.}
  not_covered: {type: list, default: [alcohol, gifts], description: Categories (in lower case) that are never paid.}

nodes:
  read:
    block: csv.read
    with:
      columns: {date: date, employee: string, category: string, amount: number, receipt: boolean}
    from: {file: inputs.expenses}

  check:
    block: flow.each
    with: {graph: policy}
    from:
      items: read.rows
      inputs.limit: inputs.limit
      inputs.receipt_above: inputs.receipt_above
      inputs.not_covered: inputs.not_covered

  report:
    block: text.template
    from: {values.rows: check.results}
    with:
      template: |
        {% set flagged = rows | selectattr("problems") | list -%}
        {% set passed = rows | rejectattr("problems") | list -%}
        Expense report: {{ rows | length }} checked, {{ flagged | length }} against policy
        {% for row in flagged %}
          {{ row.expense.date }}  {{ "%-8s %-10s %9.2f" | format(row.expense.employee, row.expense.category, row.expense.amount) }}  {{ row.problems | join("; ") }}
        {%- endfor %}

        To pay     {{ "%10.2f" | format(passed | sum(attribute="expense.amount")) }}
        To review  {{ "%10.2f" | format(flagged | sum(attribute="expense.amount")) }}

outputs:
  report: report.text

graphs:
  policy:                                         # runs once for each row
    inputs: {item: object, limit: number, receipt_above: number, not_covered: list}
    nodes:
      over_limit:
        block: flow.if
        with: {op: ">", value: over the limit}
        from: {left: inputs.item.amount, right: inputs.limit}
      category:
        block: text.template
        with: {template: "{{ name | lower }}"}
        from: {values.name: inputs.item.category}
      not_covered:
        block: flow.if
        with: {op: contains, value: category not covered}
        from: {left: inputs.not_covered, right: category.text}
      needs_receipt:
        block: flow.if
        with: {op: ">"}
        from: {left: inputs.item.amount, right: inputs.receipt_above, value: inputs.item.receipt}
      no_receipt:
        block: flow.if
        with: {op: "==", right: false, value: receipt missing}
        from: {left: needs_receipt.then}
    outputs:
      expense: inputs.item
      problems: {source: [over_limit.then, not_covered.then, no_receipt.then], collect: true}
