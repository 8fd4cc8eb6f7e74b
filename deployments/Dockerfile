# From the root of the checkout:
#   docker build -f deployments/Dockerfile -t REGISTRY/multicrit:0.5.0 .
# One image serves the head and the GPU workers: torch's wheel brings its own CUDA libraries. They are
# CUDA 13, so the machine needs NVIDIA's driver 580 or later.
# The base image needs Python 3.14.2 or later. With an earlier one, `pip install` fails the build.
FROM rayproject/ray:2.61.0-py314

# NVIDIA_VISIBLE_DEVICES is left unset: on Kubernetes it would show every GPU to pods that asked for none.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
COPY --chown=ray pyproject.toml constraints.txt README.md /tmp/multicrit/
COPY --chown=ray engine /tmp/multicrit/engine
COPY --chown=ray tuning /tmp/multicrit/tuning
COPY --chown=ray deployments /tmp/multicrit/deployments
RUN pip install --no-cache-dir --constraint /tmp/multicrit/constraints.txt '/tmp/multicrit[aws]'
