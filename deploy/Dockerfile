# A CPU image with elaunch, PyTorch and the examples. From the root of the repository:
#
#     docker build --file deploy/Dockerfile --tag elaunch-example .
#
# For your own image, the first stage and the line that installs its wheel are all it takes.
FROM python:3.12-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY elaunch elaunch
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.12-slim
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl && useradd --uid 1000 --create-home trainer
COPY examples /app/examples
WORKDIR /app
USER 1000
# As pid 1, elaunch handles signals and reaps orphans, so it needs no init.
ENTRYPOINT ["elaunch"]
