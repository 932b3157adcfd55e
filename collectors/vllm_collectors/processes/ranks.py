"""Which processes run the model."""

from vllm_collectors.observations import Process, ProcessTable, Role, Runtime


def model_runners(table: ProcessTable) -> list[Process]:
    """Workers; else engines, which then have none; else the one process that holds a driver, as in a script."""
    for role in (Role.WORKER, Role.ENGINE):
        if found := [process for process in table.processes if process.role is role]:
            return found
    found = [each for each in table.processes if each.may_be_vllm and each.runtime not in (None, Runtime.CPU)]
    return found if len(found) == 1 else []
