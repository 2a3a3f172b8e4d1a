# The default image trains and serves; `--target serving` only serves.
# BASE is any glibc image with python3 3.14 or newer and its venv module.
ARG BASE=python:3.15-slim-trixie

# Dependencies before sources, so that a source change reuses these cached layers.
FROM ${BASE} AS serving-packages
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ONLY_BINARY=:all: PIP_QUIET=1
WORKDIR /source
# pip and the build backend get a separate environment, which is not copied to the final image.
RUN python3 -m venv /opt/tools \
 && /opt/tools/bin/pip install hatchling==1.33.0 \
 && python3 -m venv --without-pip /opt/margrave
COPY pyproject.toml constraints.txt README.md LICENSE ./
RUN /opt/tools/bin/python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['cloud'], sep='\n')" >all.txt \
 && grep -Ev '^(chardet|fastexcel|matplotlib|polars|scikit-learn|xopen)\b' all.txt >serving.txt \
 && /opt/tools/bin/pip --python /opt/margrave/bin/python install --constraint constraints.txt --requirement serving.txt \
 && cd /opt/margrave/lib/python3*/site-packages \
 && find numba numpy scipy -type d -name tests -prune -exec rm -r {} +

FROM serving-packages AS serving-build
COPY solver solver
COPY service service
RUN /opt/tools/bin/hatchling build --target wheel \
 && /opt/tools/bin/pip --python /opt/margrave/bin/python install --no-deps dist/*.whl \
 && NUMBA_CACHE_DIR=/tmp/numba /opt/margrave/bin/python -m margrave.cli.precompiling /opt/compiled

FROM serving-packages AS full-build
RUN /opt/tools/bin/pip --python /opt/margrave/bin/python install --constraint constraints.txt --requirement all.txt \
 && cd /opt/margrave/lib/python3*/site-packages \
 && find matplotlib mpl_toolkits sklearn -type d -name tests -prune -exec rm -r {} +
COPY --from=serving-build /source/dist dist
RUN /opt/tools/bin/pip --python /opt/margrave/bin/python install --no-deps dist/*.whl

FROM ${BASE} AS runtime
LABEL org.opencontainers.image.title="Margrave" \
      org.opencontainers.image.description="Fast, exact kernel SVMs, from a data file to a served model" \
      org.opencontainers.image.licenses="MIT"
RUN echo "margrave:x:10001:10001::/tmp:/usr/sbin/nologin" >>/etc/passwd \
 && echo "margrave:x:10001:" >>/etc/group
# Only /tmp is written to. It holds the JIT cache of training, and of serving on a CPU that /opt/compiled lacks.
ENV PATH=/opt/margrave/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/numba \
    MARGRAVE_COMPILED=/opt/compiled \
    PYTHONUNBUFFERED=1 \
    MARGRAVE_HOST=0.0.0.0
# Numeric, because Kubernetes cannot verify runAsNonRoot for a user name.
USER 10001:10001
WORKDIR /tmp
EXPOSE 8000
# Exec form, so that margrave receives signals directly.
ENTRYPOINT ["margrave"]

FROM runtime AS serving
COPY --from=serving-build /opt/margrave /opt/margrave
COPY --from=serving-build /opt/compiled /opt/compiled
CMD ["serve", "/models"]

FROM runtime
COPY --from=full-build /opt/margrave /opt/margrave
COPY --from=serving-build /opt/compiled /opt/compiled
CMD ["demo"]
