"""Maps apps/ and cuda/ into the wheel; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["gnnscatter", "gnnscatter.*"]),
        "gnnscatter_apps",
        *(f"gnnscatter_apps.{name}" for name in find_packages("apps")),
        "gnnscatter_cuda",
    ],
    package_dir={"gnnscatter_apps": "apps", "gnnscatter_cuda": "cuda"},
    package_data={"gnnscatter": ["py.typed"], "gnnscatter_cuda": ["*.cu", "*.cuh"]},
)
