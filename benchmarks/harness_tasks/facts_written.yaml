# The same items, answered by greedy generation after two examples.
task: facts_written
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/harness_tasks/facts.jsonl
test_split: test
output_type: generate_until
description: "The capital of Italy is Rome.\nThe opposite of hot is cold.\n"
doc_to_text: "{{start}}"
doc_to_target: " {{answer}}"
generation_kwargs:
  until: [".", ",", "\n"]
  do_sample: false
  max_gen_toks: 8
metric_list:
  - metric: exact_match
metadata:
  version: 1
