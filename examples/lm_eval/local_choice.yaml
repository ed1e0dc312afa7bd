# Multiple choice on choices.jsonl in the working directory.
# Each line: {"context": "...", "choices": ["...", "..."], "answer": 0}
task: local_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: choices.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: context
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
