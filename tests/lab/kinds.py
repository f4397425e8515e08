"""Which kind of lab a name stands for."""

from lab.instance import Lab
from lab.vpc.bare import BareLab
from lab.vpc.instance import VpcLab


def open_lab(name: str) -> Lab:
    """The lab of that name, of whichever kind it is."""
    bare = BareLab(name)
    if bare.marker.exists():
        return bare
    return VpcLab(name) if bare.subnet.directory.exists() else Lab(name)
