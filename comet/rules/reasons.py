"""Why a saved tensor stays exact. The values are the report's words, which users' programs may read."""

from enum import Enum


class Reason(str, Enum):
    # What the backward formula does with it.
    WEIGHT = "a weight"
    COMPARES = "its gradient compares values"
    SINGULAR = "its gradient has no bound near zero, or spans many scales"
    LOSS = "a loss's gradient is a small difference"
    LINEAR_ALGEBRA = "linear algebra may be ill-conditioned"
    ATTENTION_STATISTIC = "attention's mask or logsumexp"
    NORM_STATISTIC = "a norm's statistics or weight"
    NARROW_NORM = "a norm over few values"
    NO_THRESHOLD = "a gate without a usable threshold"
    CONSTANT_INPUT = "a checkpointed region's constant input"
    KERNEL = "a fused kernel or loss needs it exact"
    UNEXPECTED = "{} saves other tensors than comet expects of it"
    OWN_FORMULA = "a DTensor's backward may read it in another way"
    NO_RULE = "its consumer has no rule"
    DIFFERENT_FORMS = "its consumers need it in different forms"

    # What kind of tensor it is.
    SMALL = "it is small"
    DTYPE = "the codec does not take {}"
    PARTIAL = "it is one rank's term of a sum"
    BYTES = "opaque bytes"
    SHARES_MEMORY = "it shares memory with a tensor that is exact"
    MAYBE_WEIGHT = "it may be a weight"

    # What the forward or the backward pass has shown.
    CHANGED = "it was changed in place, or viewed as two dtypes"
    NOT_FOUND = "its consumer was not found"
    TWO_STREAMS = "it is saved on two CUDA streams"
    EDITED = "it is not what the ops before it returned"
    SELECTS = "a checkpointed region selects by value"
    CREATE_GRAPH = "a backward pass with create_graph=True reads it"
    SECOND_CONSUMER = "more than a matmul reads these probabilities"
    PARAMETERS_CHANGE = "parameters change between the forward and the backward pass"

    # What the user or the policy has chosen.
    EXCLUDED = "it is excluded"
    DECLARED = "`rules` says so"
    POLICY = "the policy keeps it"
    MEASURING = "its bound has not been measured yet"
    FITS = "it fits the budget"

    # In compiled code.
    OTHER_BACKEND = "the model is compiled as a whole, on another backend than Inductor"
    NO_COMPILED_RULE = "compiled code passes it to {}, which has no rule there"
    CONSTANT = "a weight or a constant"
    BROADCAST = "it is broadcast"
    VARIABLE_SCALE = "attention's scale is not a constant"
    COMPARES_AND_COMPUTES = "compiled code both compares it and computes with it"
    SEVERAL_ATTENTIONS = "several attention ops of a compiled graph read it"
