import pytest

from nanbench.findings.mends import Mend
from nanbench.remedies.changes import Change


@pytest.mark.parametrize("is_precisions_fault", [False, True])
def test_a_dropped_update_blames_the_batch_only_if_the_precision_is_not_at_fault(is_precisions_fault):
    words = Mend([Change("dropped_update")]).words(is_precisions_fault=is_precisions_fault)
    assert ("batch" in words, "remedy" in words) == (not is_precisions_fault, is_precisions_fault)
