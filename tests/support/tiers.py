"""Which cases `make test` runs, so that CI ends in time on two cores. `--slow` adds the others.

Every spec is always held to the interpreter on every back end, and to its peer. The other promises are kept by the
runtime, which all specs share, so one spec of each kind stands for them. Most of a case's time goes to compiling C
kernels, or to Triton's interpreter.
"""

import re
from fnmatch import fnmatch

# Elementwise, with reductions, and with matrix products.
KINDS = "adamw|adafactor|muon"
TORCH = "single|foreach"

# The first pattern that fits a test gives its quick cases: those with a match between the dashes of their id.
QUICK_CASES = {
    "authoring/test_commands.py::test_explain_lists_*": KINDS,
    "authoring/test_names.py::test_likely_names": "option",
    "authoring/test_text.py::test_words_stay_words": "code|braces|a last trigraph",
    "contract/test_awkward_inputs.py::test_large_and_small_gradients": "adamw|adafactor",
    "contract/test_capture.py::*": ".*",
    "contract/test_layouts.py::test_stochastic_rounding_*": "adamw|triton",
    "contract/test_layouts.py::*": ".*",
    "contract/test_meaning.py::test_float64": rf"{KINDS}|busy-\w+-(?!capturable)\w+",
    "contract/*": KINDS,
    "distributed/test_formats.py::test_cut_blocks_and_reductions": TORCH,
    "distributed/test_formats.py::test_whole_blocks_*": "foreach|c",
    "distributed/test_meaning.py::test_random_bits_in_a_rule_*": TORCH,
    "distributed/test_meaning.py::test_triton_on_shards": "adafactor",
    "distributed/test_meaning.py::test_shards_follow_the_whole": f"every_reduction|{KINDS}",
    "distributed/test_owners.py::test_each_matrix_is_worked_on_once_*": "hsdp",
    "distributed/test_owners.py::test_extra_memory_*": "fsdp",
    "distributed/test_owners.py::test_rules_with_matrix_state_*": "SOAP",
    "distributed/test_owners.py::test_saved_on_four_ranks_*": "SOAP",
    "distributed/test_random_specs.py::*": "0|1",
    "distributed/test_training.py::test_ddp_replicas_*": "AdamW",
    "formats/test_blocks.py::test_codes_follow_the_formula": rf"{TORCH}|c|True-\((?!130).*\)-\w+-triton",
    "formats/test_rules.py::test_every_rule_follows_the_interpreter": f"foreach|(single|c)-({KINDS})|triton-sgd",
    "formats/test_rules.py::test_exact_weights_equal_a_float32_run": f"{TORCH}|c|None",
    "formats/test_rules.py::test_wrappers_and_methods_see_the_whole_weight": TORCH,
    "frameworks/test_averages.py::test_accelerate": "AdamWScheduleFree",
    "frameworks/test_averages.py::test_trainer_follows_*": "Prodigy",
    "frameworks/test_averages.py::test_trainer_saves_*": "EMA",
    "frontend/test_reference.py::test_every_example_is_stepped": f"{TORCH}|triton",
    "matrix/test_groups.py::test_it_trains_with_no_other_set_up": "Muon",
    "matrix/test_language.py::test_a_uniform_first_value_*": "lr",
    "peers/test_checkpoints.py::test_our_distributed_checkpoint_*": f"{KINDS}|prodigy|soap",
    "peers/test_known_faults.py::test_a_long_sum_does_not_drift": "c",
    "peers/test_matrix_rules.py::test_a_very_long_side_*": "SOAP",
    "peers/test_matrix_rules.py::test_degenerate_gradients_*": "dtype0-(SOAP|GaLore|Muon)",
    "peers/test_matrix_rules.py::test_formats_clipping_and_a_wrapper_*": "SOAP",
    "peers/test_matrix_rules.py::test_muons_relatives_*": r"\w+-\{\}",
    "peers/test_matrix_rules.py::test_soap_where_the_basis_is_unique": ".*'shampoo_beta'.*",
    "peers/test_parameter_free.py::test_each_step_follows_the_peer": TORCH,
    "peers/test_published.py::test_each_step_follows_the_peer": TORCH,
    "peers/test_torch.py::test_adafactor_for_twenty_steps_on_every_shape": f"{TORCH}|c",
    "peers/test_torch.py::test_each_step_follows_the_peer": f"{TORCH}|Adafactor|AdamW|SGD",
    "released/test_released.py::test_a_run_from_the_start": f"{KINDS}|mine",
    "runtime/test_c_cache.py::test_a_first_step_at_an_awkward_time": "fork",
    "runtime/test_surroundings.py::test_fake_tensors": KINDS,
    "search/test_random_arguments.py::test_arguments_and_groups": "Adafactor|AdamW",
    "sharing/test_clipping.py::test_a_norm_that_is_not_finite_*": f"{TORCH}|c|ema",
    "sharing/test_clipping.py::test_it_is_clipping_and_then_a_step": f"foreach|{KINDS}",
    "sharing/test_wrappers.py::test_the_average_does_not_stall_*": f"{TORCH}|bfloat16",
    "sharing/test_wrappers.py::test_wrappers_nest": "foreach|adafactor",
}


def pattern_of(node_id):
    test = node_id.removeprefix("tests/").partition("[")[0]
    return next((pattern for pattern in QUICK_CASES if fnmatch(test, pattern)), None)


def is_quick(node_id):
    cases = QUICK_CASES.get(pattern_of(node_id), ".*")
    return re.search(f"(^|-)({cases})(-|$)", node_id.partition("[")[2].removesuffix("]")) is not None


def faults(node_ids):
    """Given the whole suite: the patterns that fit no test, and the tests that are left with no quick case."""
    tests = {each.partition("[")[0] for each in node_ids}
    kept = {each.partition("[")[0] for each in filter(is_quick, node_ids)}
    return sorted(QUICK_CASES.keys() - set(map(pattern_of, tests))) + sorted(tests - kept)
