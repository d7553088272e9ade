# A small local task for the starter, which trains on Python's source.
task: python_keywords
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/python_keywords.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: 0
metric_list: [{metric: acc}]
