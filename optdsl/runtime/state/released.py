"""The keys that the bundled optimizers saved in the releases whose checkpoints did not name their rule.

Such a checkpoint can be told only by its keys. These tables describe stored files, so they never change.
"""

from typing import NamedTuple


class Keys(NamedTuple):
    options: frozenset[str]
    states: frozenset[str]


def _keys(options: str, states: str) -> Keys:
    return Keys(frozenset(options.split()), frozenset(states.split()))


# By the name of the spec that holds the update, so AdamW is under Adam.
RULES = {
    "AdaBelief": _keys(
        "lr betas eps weight_decay amsgrad decoupled_weight_decay rectify", "exp_avg exp_avg_var max_exp_avg_var"
    ),
    "Adadelta": _keys("lr rho eps weight_decay", "acc_delta square_avg"),
    "Adafactor": _keys("lr beta2_decay eps d weight_decay", "col_var row_var variance"),
    "Adagrad": _keys("lr lr_decay weight_decay initial_accumulator_value eps", "sum"),
    "Adam": _keys("lr betas eps weight_decay amsgrad decoupled_weight_decay", "exp_avg exp_avg_sq max_exp_avg_sq"),
    "Adamax": _keys("lr betas eps weight_decay", "exp_avg exp_inf"),
    "AdaMuon": _keys(
        "lr betas weight_decay use_adjusted_lr signed eps ns_steps ns_method ns_bfloat16 algorithm use_muon "
        "adamw_betas adamw_eps flatten batched parts transposed",
        "exp_avg exp_avg_sq m v",
    ),
    "AdamWScheduleFree": _keys("lr betas eps weight_decay warmup_steps r weight_lr_power train_mode", "exp_avg_sq z"),
    "Adan": _keys("lr betas eps weight_decay no_prox", "exp_avg exp_avg_diff exp_avg_sq prev_grad"),
    "AdEMAMix": _keys("lr betas alpha beta3_warmup alpha_warmup eps weight_decay", "exp_avg exp_avg_slow exp_avg_sq"),
    "ADOPT": _keys("lr betas eps clip_exponent weight_decay decoupled_weight_decay", "exp_avg exp_avg_sq"),
    "ASGD": _keys("lr lambd alpha t0 weight_decay", "ax eta mu"),
    "CAME": _keys(
        "lr eps clip_threshold betas weight_decay",
        "exp_avg exp_avg_res_col exp_avg_res_row exp_avg_sq exp_avg_sq_col exp_avg_sq_row",
    ),
    "CautiousAdamW": _keys("lr betas eps weight_decay rescale", "exp_avg exp_avg_sq"),
    "DAdaptAdam": _keys(
        "lr betas eps weight_decay log_every decouple use_bias_correction d0 growth_rate fsdp_in_use layer_scale",
        "exp_avg exp_avg_sq s",
    ),
    "GaLore": _keys(
        "lr betas eps weight_decay correct_bias rank update_proj_gap scale proj_type",
        "exp_avg exp_avg_sq projected_avg projected_avg_sq projector",
    ),
    "Grams": _keys("lr betas weight_decay eps", "exp_avg exp_avg_sq"),
    "HFAdafactor": _keys(
        "lr eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step warmup_init",
        "RMS exp_avg exp_avg_sq exp_avg_sq_col exp_avg_sq_row",
    ),
    "LAMB": _keys("lr betas eps weight_decay debias max_param_norm", "exp_avg exp_avg_sq"),
    "LaProp": _keys("lr betas weight_decay eps", "exp_avg exp_avg_lr_1 exp_avg_lr_2 exp_avg_sq"),
    "LARS": _keys("lr momentum dampening weight_decay nesterov trust_coefficient", "momentum_buffer"),
    "Lion": _keys("lr betas weight_decay", "exp_avg"),
    "MADGRAD": _keys("lr momentum weight_decay eps decouple_decay", "grad_sum_sq s x0"),
    "MARS": _keys(
        "lr betas gamma optimize_1d lr_1d_factor betas_1d weight_decay weight_decay_1d eps",
        "exp_avg exp_avg_sq last_grad",
    ),
    "Muon": _keys(
        "lr weight_decay momentum nesterov ns_coefficients eps ns_steps adjust_lr_fn ns_bfloat16 algorithm "
        "adamw_betas adamw_eps use_muon ns_method flatten batched parts transposed",
        "exp_avg exp_avg_sq momentum_buffer",
    ),
    "NAdam": _keys("lr betas eps weight_decay momentum_decay decoupled_weight_decay", "exp_avg exp_avg_sq mu_product"),
    "NorMuon": _keys(
        "lr momentum beta2 weight_decay nesterov update_scale use_adjusted_lr eps ns_steps ns_method ns_bfloat16 "
        "algorithm use_muon adamw_betas adamw_eps flatten batched parts transposed",
        "exp_avg exp_avg_sq momentum_buffer second_momentum_buffer",
    ),
    "Prodigy": _keys(
        "lr betas beta3 eps weight_decay decouple use_bias_correction safeguard_warmup d0 d_coef growth_rate "
        "fsdp_in_use slice_p",
        "exp_avg exp_avg_sq p0 s",
    ),
    "RAdam": _keys("lr betas eps weight_decay decoupled_weight_decay", "exp_avg exp_avg_sq"),
    "RAdamScheduleFree": _keys(
        "lr betas eps weight_decay r weight_lr_power silent_sgd_phase train_mode", "exp_avg_sq z"
    ),
    "RMSprop": _keys("lr alpha eps weight_decay momentum centered", "grad_avg momentum_buffer square_avg"),
    "Rprop": _keys("lr etas step_sizes", "prev step_size"),
    "Scion": _keys("lr momentum constraint norm_type scale weight_decay weight_decouple ns_steps ns_bfloat16", "d"),
    "SGD": _keys("lr momentum dampening weight_decay nesterov", "momentum_buffer"),
    "SGDScheduleFree": _keys("lr momentum weight_decay warmup_steps r weight_lr_power train_mode", "z"),
    "Shampoo": _keys(
        "lr betas epsilon weight_decay max_preconditioner_dim precondition_frequency start_preconditioning_step "
        "grafting_beta2 grafting_epsilon",
        "exp_avg exp_avg_sq left left_root right right_root",
    ),
    "SOAP": _keys(
        "lr betas shampoo_beta weight_decay precondition_frequency max_precondition_dim precondition_1d "
        "correct_bias normalize_gradient eps",
        "exp_avg_sq left left_basis right right_basis rotated_avg",
    ),
    "Sophia": _keys("lr betas rho weight_decay bs update_period hessian_is_given", "exp_avg hessian"),
    "StableAdamW": _keys("lr betas eps weight_decay", "exp_avg exp_avg_sq"),
}
# An option of each wrapper.
WRAPPERS = {"EMA": "ema_decay", "Lookahead": "lookahead_steps", "SAM": "sam_rho"}
