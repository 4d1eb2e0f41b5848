PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The demo clears only what it made of its own sample. Your posts get a new folder each time.
OUT := $(if $(INPUT),out/posts-$(shell date +%Y%m%d-%H%M%S),out/demo)
STEPS ?= $(if $(INPUT),400,150)
TEXT ?= Buongiorno a [MASK]!
# A flag cannot be given twice, so the demo's own gives way to one in FLAGS or in its flag file.
VOCAB_SIZE = $(if $(findstring --vocab_size,$(FLAGS))$(findstring --flagfile,$(FLAGS)),,--vocab_size=4000)
# $(call quoted,text) is one shell word, whatever the text holds. $(call out,name) is a path in OUT.
quoted = '$(subst ','\'',$(1))'
out = $(call quoted,$(OUT)/$(1))
PYTHON_VERSION = $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')

.PHONY: install demo ui test test-extended lint peers worker-env bench bench-quick bench-defaults

install: $(VENV)/installed-test

$(BIN)/python:
	$(if $(filter 3.11 3.12 3.13,$(PYTHON_VERSION)),,$(error Rondine needs Python 3.11, 3.12 or 3.13, \
		and $(PYTHON) is $(or $(PYTHON_VERSION),not there). Choose one with PYTHON=python3.13))
	$(PYTHON) -m venv $(VENV)

# Each target installs only what it needs.
$(VENV)/installed-ui: EXTRAS := [ui]
$(VENV)/installed-test: EXTRAS := [test,dask,ui]
$(VENV)/installed $(VENV)/installed-ui $(VENV)/installed-test: setup.py constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.$(EXTRAS)'
	@touch $@ $(VENV)/installed

# Your own INPUT has no labels, so its demo ends with the language model.
demo: $(VENV)/installed
ifndef INPUT
	@$(BIN)/python -m configs.samples.write_demo $(call quoted,$(OUT))
	@echo 'The sample is put together from model-written phrases, so its scores only show the steps.'
	@echo 'For your own posts: make demo INPUT=your-posts'
endif
	$(BIN)/rondine-prepare --input=$(if $(INPUT),$(call quoted,$(INPUT)),$(call out,sample/posts.csv)) --output=$(call out,data) \
		$(VOCAB_SIZE) $(if $(INPUT),,--exclude=$(call out,sample/test.csv)) $(FLAGS)
	$(BIN)/rondine-train --data=$(call out,data) --model=bert-tiny --model_dir=$(call out,model) --num_train_steps=$(STEPS)
	$(BIN)/rondine-predict --model_dir=$(call out,model) --text=$(call quoted,$(TEXT))
ifndef INPUT
	$(BIN)/rondine-sample --input=$(call out,sample/posts.csv) --output=$(call out,sheet.csv) --size=600
	@echo 'Here you would label the sheet. The demo fills it in from what it knows of its sample.'
	@$(BIN)/python -m configs.samples.label_sheet $(call out,sheet.csv)
	$(BIN)/rondine-finetune --init_checkpoint=$(call out,model) --model_dir=$(call out,classifier) \
		--train_file=$(call out,sheet.csv) --test_file=$(call out,sample/test.csv) --folds=3
	$(BIN)/rondine-predict --model_dir=$(call out,classifier) --input=$(call out,sample/posts.csv) \
		--output=$(call out,labelled.csv) --cross_fitted
	$(BIN)/rondine-estimate --input=$(call out,labelled.csv) --labels=$(call out,sheet.csv) --by=month \
		--output=$(call out,shares.csv)
endif

ui: $(VENV)/installed-ui
	$(BIN)/rondine-ui $(FLAGS)

test: install
	$(BIN)/pytest -q -m 'not extended' --numprocesses=2 --dist=loadfile

test-extended: install
	$(BIN)/pytest -q -m extended $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install peers models
	$(BIN)/python -m benchmarks.prepare $(FLAGS)
	$(BIN)/python -m benchmarks.dedup $(FLAGS)
	$(BIN)/python -m benchmarks.wide $(FLAGS)
	$(BIN)/python -m benchmarks.dataset $(FLAGS)
	$(BIN)/python -m benchmarks.buckets
	$(BIN)/python -m benchmarks.scale $(FLAGS)
	$(BIN)/python -m benchmarks.streaming $(FLAGS)
	$(BIN)/python -m benchmarks.training $(FLAGS)
	$(BIN)/python -m benchmarks.learning $(FLAGS)
	$(BIN)/python -m benchmarks.families $(FLAGS)

# The headline ratios alone, with one turn each.
bench-quick: install peers
	$(BIN)/python -m benchmarks.prepare --quick $(FLAGS)
	$(BIN)/python -m benchmarks.dedup $(FLAGS)
	$(BIN)/python -m benchmarks.wide --only prepare --sizes 500000 --ways command one_core $(FLAGS)
	$(BIN)/python -m benchmarks.training --quick $(FLAGS)
	$(BIN)/python -m benchmarks.families --quick $(FLAGS)

bench-defaults: install
	$(BIN)/python -m benchmarks.defaults $(FLAGS)
	$(BIN)/python -m benchmarks.releases $(FLAGS)

include environments.mk

# The programs that tests and benchmarks compare Rondine with. pip goes first for PyTorch, because
# it honours a machine's own choice of build.
peers: .venv-peers/installed

.venv-peers/installed: benchmarks/peers.txt | $(UV)
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet $$(grep ^torch $<)
	$(UV) pip install --quiet --python .venv-peers -r $<
	@touch $@

# What a Dataflow worker has before the staged wheel arrives.
worker-env: .venv-worker/installed

.venv-worker/installed: constraints.txt beam_pipelines/runners/wheel.py | $(UV)
	$(PYTHON) -m venv .venv-worker
	$(UV) pip install --quiet --python .venv-worker -c constraints.txt 'apache-beam[gcp]' \
		$$($(PYTHON) -m beam_pipelines.runners.wheel)
	@touch $@
