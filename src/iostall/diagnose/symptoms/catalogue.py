"""Every rule on a host's counters."""

from iostall.diagnose.symptoms.disks import disk_symptoms
from iostall.diagnose.symptoms.filesystems import filesystem_symptoms
from iostall.diagnose.symptoms.gpus import gpu_symptoms
from iostall.diagnose.symptoms.links import link_symptoms
from iostall.diagnose.symptoms.servers import server_symptoms
from iostall.diagnose.symptoms.symptom import Symptom
from iostall.signals.signal import Signals

_RULES = (link_symptoms, server_symptoms, filesystem_symptoms, disk_symptoms, gpu_symptoms)


def symptoms_of(signals: Signals) -> list[Symptom]:
    return [symptom for rule in _RULES for symptom in rule(signals)]
