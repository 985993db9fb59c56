# Python 3.14 and make are all that is needed: everything else goes into .venv.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export UV_PYTHON_DOWNLOADS := never

.PHONY: install demo test lint pins

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r requirements.txt -e .
	$(BIN)/python -m compileall -q orchestrator simulators learners storage
	touch $@

demo: install
	@run=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/lensloop run configs/demo.toml --store $$run.zarr --plot $$run.png && \
	$(BIN)/lensloop report $$run.zarr --out "$$PWD/$$run.html"

test: install
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pins:
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version $(shell cat .python-version) --no-annotate \
		--custom-compile-command "make pins" pyproject.toml --group dev -o requirements.txt
