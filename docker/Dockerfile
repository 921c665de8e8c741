# One image for every role. Build it from the repository's root.

# Any Debian-like image with Python 3.11 or later and venv.
ARG BASE=docker.io/library/python:3.12-slim

# In a stage of its own, so that no other change of pyproject.toml installs them all again.
FROM ${BASE} AS requirements
ARG EXTRAS="metrics onnx"
COPY pyproject.toml docker/requirements.py ./
RUN python3 requirements.py $EXTRAS > /requirements.txt

FROM ${BASE}

# Where torch comes from. Empty means pip's own index, whose Linux builds include CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

ENV PATH=/opt/fedthorn/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
WORKDIR /src

COPY constraints.txt ./
RUN python3 -m venv /opt/fedthorn \
 && pip install --quiet --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision

COPY --from=requirements /requirements.txt ./
RUN pip install --quiet --constraint constraints.txt --requirement requirements.txt

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home fedthorn \
 && install -d -o fedthorn /work /data /state /kit /kits/server /kits/helper \
      /kits/assistant-0 /kits/assistant-1 /kits/client-0 /kits/client-1 /kits/client-2 /kits/client-3 /kits/client-4

COPY . ./
RUN pip install --quiet --no-deps . && cp -r docker/inside /demo && chmod -R a+rX /demo && rm -r /src/*

# With this, a private site refuses a state folder that is no volume. There is no VOLUME for it,
# since a new container would get a new and empty one.
ENV FEDTHORN_IMAGE=1
USER 10001
WORKDIR /work
ENTRYPOINT ["fedthorn"]
CMD ["--help"]
