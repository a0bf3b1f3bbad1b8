"""The model zoo, and the commands that validate and benchmark rewritten models.

the zoo        zoo, networks, hugging_face, weights, export
inputs         feeds, text, size_options
validate       validate, accuracy, precisions, sessions
bench          bench, cases, contenders, forms, measure, runners, roofline
its results    results, summary, standings, markdown, chart
bench-ops      op_bench, op_cases, op_runners, op_results
bench-serving  serving_bench, serving_measures, bundle_bench, plain_host
processes      workers, worker, turns, forks, gpu_memory
"""
