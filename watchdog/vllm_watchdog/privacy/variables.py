"""The environment variables that may be shown. Their values still go through redaction."""

import re
from collections.abc import Mapping

from vllm_watchdog.privacy.secret_names import is_suspect_variable

_ALLOWED = re.compile(
    r"(VLLM|NCCL|TORCH|PYTORCH|GLOO|CCL|PSM3|FI|HCCL|HABANA|PT_HPU|RCCL|HSA|ZE|ONEAPI|UCX|OMP)_\w+"
    r"|(CUDA|HIP|ROCR|NVIDIA|ASCEND_RT)_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING|MASTER_(ADDR|PORT)|RAY_DEDUP_LOGS"
    r"|HF_HUB_OFFLINE|HF_HOME|XDG_CACHE_HOME|AMD_SERIALIZE_KERNEL|ASCEND_LAUNCH_BLOCKING|PYTHONFAULTHANDLER|MAX_JOBS"
)


def allowed_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value[:500]
        for name, value in sorted(environ.items())
        if _ALLOWED.fullmatch(name) and not is_suspect_variable(name) and not name.startswith("VLLM_WATCHDOG")
    }
