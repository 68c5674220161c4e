# The items are model-written and model-labelled. They compare two backends, and rank no models.
task: facts_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/harness_tasks/facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "{{start}}"
doc_to_choice: choices
doc_to_target: "{{choices.index(answer)}}"
metric_list:
  - metric: acc
  - metric: acc_norm
metadata:
  version: 1
