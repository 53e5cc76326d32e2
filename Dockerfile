# One image for the controller and the agent. The base needs glibc, and Python 3.11 or later with venv.
ARG BASE=python:3.12-slim
FROM ${BASE}

WORKDIR /source
COPY pyproject.toml ./
# The dependencies get a layer of their own, which a change to the code leaves in the cache.
RUN python3 -m venv /opt/healthguard \
 && python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
 && /opt/healthguard/bin/pip install --no-cache-dir --requirement requirements.txt
COPY README.md LICENSE ./
COPY policies policies
COPY slurm slurm
COPY healthguard healthguard
RUN /opt/healthguard/bin/pip install --no-cache-dir --no-deps .

WORKDIR /
ENV PATH=/opt/healthguard/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 9470
ENTRYPOINT ["healthguard"]
