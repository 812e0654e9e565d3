"""The adaptive policies' constants, each with what set it.

`python -m bench.constants` halves and doubles them, and the figures here are from its scenarios. A constant
is called flat if that changes no figure by more than chance does: only its order of magnitude matters.
"""

# ---- Measuring

ROLE_STEPS, CHECK_STEPS = 3, 3
EXACT_STEPS = 1 + ROLE_STEPS + CHECK_STEPS
"""The first is for the closed forms. Users are promised that the eighth step is compressed."""

MOST_GROUPS = 12
"""Of roles, each of which costs a backward pass. Flat."""

SMALL_ROLE = 0.01
"""Of the values. A smaller role without a rule is not worth the two passes that would admit it. Flat."""

MANY_NEW = 0.02
"""Of a step's values, from which new sites are measured without waiting for their turn. Flat."""

PATIENCE = 16
"""Measured steps in a row that show nothing. GradScaler starts at 2¹⁶, and halves that at each overflow."""

CURVES_EVERY = 6
"""Measurements. Each curve takes twelve runs of the codec on the host. Flat."""

# ---- Checks

SHORTEST_INTERVAL, LONGEST_INTERVAL = 8, 192
"""Steps between checks. Flat for the noise. At the longest, checks add about 1% to the backward passes."""

FIRST_CHECK = EXACT_STEPS + SHORTEST_INTERVAL
"""The steps before the first routine check, unless something brings it forward. Benchmarks run past it."""

INTERVAL_GROWTH = 1.6
"""Without growth, a run of 300 steps repeats backward 51 times in place of 19."""

SURPRISE = 1.5
"""A check's noise over the expected one, from which the interval is halved. At 0.75 that run takes 86."""

OUTLIER = 4.0
"""The most surprise that one check counts for, and the drift from which the roles are probed again. Flat."""

EXTRA_EVERY = 4
"""Checks, one of which takes one more pass: for bias, or for the next role in turn. Flat."""

ESTIMATE_WEIGHT, CHECK_WEIGHT, SHARE_WEIGHT = 0.2, 0.4, 0.3
"""Of the latest value, in the moving averages of sites' noises, of checks and of parameters' sizes. Flat."""

LEAST_GAIN = 0.25
"""Checks may lower an estimate only so far, since a bound under a 16-bit value's spacing shows no noise."""

LEAST_ONWARD = 0.1
"""Of a role's noise, which is taken to go on to other layers even if closed forms explain all of it. Flat."""

BIASED_CHECKS = 3
"""In a row. Noise that lies in one direction passes for bias in about a third of the draws."""

BIAS_OF_LEVEL, BIAS_OF_NOISE = 0.25, 0.2
"""A bias counts if it is over both. No scenario has one, since the rules' caps rule it out."""

ADMITTED_NOISE, ADMITTED_BIAS = 0.2, 0.02
"""Of the level, for a role without a rule. They admit sin(x), and neither sin(20x) nor digamma."""

# ---- Alarms and cancellation

ALARM = 10.0
"""Times the level. With hard batches that recur, 20 nearly doubles the noise, and 5 costs 4% of the ratio."""

DOUBT, PARAMETER_DOUBT = 4.0, 40.0
"""Times the level, from which a surprising check leads to an exact one: for the whole gradient, which is
flat, and for one parameter. At 20, some scale of a deep ResNet passes that by chance.
"""

RISE, FALL = 1.6, 0.4
"""Of the expected κ, at which a check is brought forward. Twice the fall takes a quarter more passes."""

RECENT_STEPS = 8
"""Whose mean κ is expected. Flat."""

RISING_STEPS = 6
"""In a row, each with more κ than the last, which chance gives once in 720."""

PEAK_STEPS, PEAK_FADING, PEAK_SHARE = 50, 0.97, 1 / 3
"""A rare hard batch gets three times the level. Half the steps regain a fifth of the ratio after a hard
spell, and protect only against batches that recur twice as often. The others are flat.
"""

MOST_SATURATED = 0.9
"""Of a gradient that is taken to be noise. At 0.95 an alarm overshoots, and at 0.8 it takes a second one."""

DEPTH_RATIO_RISE, ORDINARY_DEPTH_RATIO = 5.0, 512.0
"""The rise that casts doubt, and the depth ratio past which layers amplify more than rules allow. Flat."""

ORDINARY_NOISE, ORDINARY_KAPPA = 0.04, 40.0
"""The most that the starting bounds suit: of the noise through the layers' inputs, and of κ where none is
stored. Twice that noise takes a hard loss without probes from 0.020 to 0.029. The κ is flat.
"""

GATE_KAPPA = 3.0
"""The most κ that the starting bound of a checkpointed region's input suits. A bound of b·σ flips about 0.4·b
of a ReLU's open gates, which is a noise of 0.4·b·κ, and here a fifth of the usual level.
"""

ASSUMED_NOISE = 2.0
"""Over κ, of unmeasured sites with a mean square error of 1. Half or twice moves the report by a third."""

INPUT_NOISE = 0.5
"""The same for a layer's input without a closed form. By κ's definition it is the input's variance over its
mean square, which is a little over a half after a ReLU or a GELU.
"""

# ---- GradientNoise's budgets, in units of its level. docs/internals/method.md gives their reasons.

USUAL_LEVEL = 0.05
"""The default, which the rules' starting bounds suit."""

WHOLE_MARGIN = 1.2
"""At 0.6, a CNN's noise is over the level."""

MEAN_BUDGET, LAYER_BUDGET = 2.5, 4.0
"""Twice the second takes a CNN's noisiest parameter from 0.20 to 0.36."""

MATRIX_BUDGET = 0.8
"""At 1.6, a learning transformer's noisiest parameter goes from 0.15 to 0.35."""

PARAMETER_BUDGET = 6.5
"""At 16 a bias that nearly cancels settles at 1.6, and at 8 it passes 1 for some seeds."""

UNMEASURED_SHARE = 0.5
"""The most that is set aside for sites whose noise is not known. Without probes, none doubles the noise."""

PROFILE_LENGTH = 32
"""The noisiest parameters, which are kept for each role. Flat."""

SATURATED = 0.6
"""Of a compressed step's gradient, from which it may be rounding error. At 0.8, cancelled biases cost a
fifth of the ratio.
"""
