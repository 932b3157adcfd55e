"""Dynamo imports an image processor that needs torchvision, which has no build beside this CPU torch."""

import sys
from unittest import mock

sys.modules["transformers.models.qwen2_vl.image_processing_qwen2_vl"] = mock.MagicMock()
