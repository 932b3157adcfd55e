"""vLLM's CPU build has no Ray resource of its own. This lets it take Ray's "GPU"s, which are only numbers."""

import importlib.machinery
import sys


class PlatformPatcher:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "vllm.platforms.interface":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            module.Platform.ray_device_key = "GPU"

        spec.loader.exec_module = load_and_patch
        return spec


sys.meta_path.insert(0, PlatformPatcher)
