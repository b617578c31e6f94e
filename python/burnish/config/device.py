"""The options that choose a device."""

from burnish.config.base import Options
from burnish.config.declaration import config_class, option


@config_class(group="Device")
class DeviceOptions(Options):
    """Where a model runs."""

    device: str = option("auto", "Torch device, such as cpu or cuda")
    device_plugin: str | None = option(None, "Vendor module to import, which registers its device")


@config_class(group="Device")
class TrainerDeviceOptions(DeviceOptions):
    """With transformers' own way to choose the CPU."""

    use_cpu: bool = option(False, "Shorthand for device cpu")
