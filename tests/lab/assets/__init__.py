"""What the lab boots and serves, built on first use."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from lab import addresses
from lab.assets import debian, images, nvidia, releases, repositories, upstream
from lab.assets.cache import cached
from lab.host import KUBERNETES_VERSIONS, kubernetes


@dataclass(frozen=True)
class Assets:
    root_filesystem: Path
    registry_binary: Path
    images: Path
    sites: dict[str, Path]
    """The document root for each host name."""


@functools.cache
def build_assets() -> Assets:
    with ThreadPoolExecutor() as pool:
        base = pool.submit(cached, debian.build_base)
        tools = pool.submit(cached, debian.build_tools)
        prefixes = map(kubernetes, KUBERNETES_VERSIONS)
        hybrid = pool.submit(cached, releases.build_hybrid_assets, releases.companions(), *prefixes)
        gpus = pool.submit(nvidia.repositories)
        runtime = cached(debian.build_runtime)
        return Assets(
            sites={
                addresses.GITHUB_ASSETS_HOST: cached(releases.build_github_assets, runtime),
                addresses.DOCKER_HOST: cached(repositories.build_docker_repository, runtime),
                addresses.ASSETS_HOST: hybrid.result(),
                addresses.CHINA_ASSETS_HOST: hybrid.result(),
                addresses.KUBERNETES_HOST: cached(upstream.build_upstream, hybrid.result()),
                addresses.CUDA_HOST: gpus.result() / "cuda",
                addresses.TOOLKIT_HOST: gpus.result() / "toolkit",
                addresses.APT_HOST: cached(repositories.build_debian_repository, base.result()),
            },
            images=cached(images.build_images, tools.result(), kubernetes()),
            registry_binary=tools.result() / "registry/usr/bin/docker-registry",
            root_filesystem=base.result() / "root",
        )
