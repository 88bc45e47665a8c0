import os


def get(name):
    return {"is_gds_available": bool(os.environ["SIMULATED_DRIVER"])}[name]
