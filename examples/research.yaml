# perdure run examples/research.yaml -i question="Why is the sky blue?" --budget 20
format: 1
name: research
description: Answers a question from Wikipedia, and names its sources.

inputs:
  question: string
  wiki: {type: string, default: "https://en.wikipedia.org/w/api.php"}

settings:
  budget: 20

nodes:
  researcher:
    block: ai.agent
    with:
      model: openai/gpt-5-mini
      system: >-
        Search first, then read the most promising articles. Answer from what you have read, briefly, and list the titles
        that you used. Say so if they do not settle the question.
      max_turns: 12
      max_time: 5m
      max_result_chars: 20000
    from: {prompt: inputs.question}
    tools: [search, read]

  search:
    block: http.request
    description: Search Wikipedia for articles.
    with:
      method: GET
      query: {action: query, list: search, srlimit: 5, format: json, formatversion: 2}
    from: {url: inputs.wiki}
    parameters:
      query.srsearch: {type: string, description: The words to search for.}

  read:
    block: http.request
    description: Read an article as plain text.
    with:
      method: GET
      query: {action: query, prop: extracts, explaintext: 1, redirects: 1, format: json, formatversion: 2}
    from: {url: inputs.wiki}
    parameters:
      query.titles: {type: string, description: The article's exact title.}
    concurrency: 2

outputs:
  answer: researcher.text
  sources: {source: read.body.query.pages.0.title, collect: true}
