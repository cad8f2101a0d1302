import pytest

pytest.register_assert_rewrite("tests.distributed.megatron_training")
