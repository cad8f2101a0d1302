import pytest

pytest.register_assert_rewrite("tests.support.custom_heads", "tests.support.megatron_training")
