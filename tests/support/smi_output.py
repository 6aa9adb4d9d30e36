"""Synthetic outputs of nvidia-smi."""

from gpuvigil.schemas.alerts import Alert
from tests.support.scenes import alerts_of

SOUND_ROW = ("NVIDIA A100-SXM...", "0", " N/A   41C    P0    62W / 400W ", "      0%")
FAILED_ROW = ("ERR!", "ERR!", "ERR!  ERR! ERR!    ERR! / ERR! ", "    ERR!")
_BORDER = "+-------------------------------+----------------------+----------------------+"


def address(gpu):
    return f"00000000:{0x10 + gpu:02X}:00.0"


def table(*rows, second=0):
    lines = [f"Mon Jan  5 13:00:{second:02d} 2026", _BORDER]
    lines += ["| NVIDIA-SMI 525.60.13    Driver Version: 525.60.13    CUDA Version: 12.0     |", _BORDER]
    for gpu, (name, errors, readings, utilization) in enumerate(rows):
        lines.append(f"|   {gpu}  {name:<18}  On   | {address(gpu)} Off | {errors:>20} |")
        lines += [f"|{readings}|      0MiB / 81920MiB |{utilization}      Default |", _BORDER]
    return "\n".join(lines) + "\n"


def gpu_report(gpu, entries="", temperature="41 C", power="62.10 W"):
    return f"""\
GPU {address(gpu)}
    Product Name                          : NVIDIA A100-SXM4-80GB
    GPU UUID                              : GPU-{gpu}
    Temperature
        GPU Current Temp                  : {temperature}
    GPU Power Readings
        Power Draw                        : {power}
{entries}
"""


def report(*gpus, time="Mon Jan  5 13:00:00 2026"):
    return f"==============NVSMI LOG==============\n\nTimestamp      : {time}\n" + "".join(gpus)


def xml_report(entries):
    gpu = f'<gpu id="{address(0)}"><temperature><gpu_temp>41 C</gpu_temp></temperature>{entries}</gpu>'
    return f"<nvidia_smi_log><timestamp>Mon Jan  5 13:00:00 2026</timestamp>\n{gpu}\n</nvidia_smi_log>"


def faults(records):
    """Each alert's kind and GPUs, as it last stood."""
    last: dict[str, Alert] = {alert.id: alert for alert in alerts_of(records)}
    return [(alert.kind, [subject.gpu for subject in alert.subjects]) for alert in last.values()]
