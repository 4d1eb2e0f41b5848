PYTHON ?= python3
BIN := .venv/bin
PACKAGES := -c constraints.txt -e '.[test,dask,ui]'
OUT ?= out/demo
SAMPLE = $(OUT)/sample
STEPS ?= $(if $(INPUT),400,150)
TEXT ?= Buongiorno a [MASK]!
# A flag cannot be given twice, so the demo's own gives way to one in FLAGS or in its flag file.
VOCAB_SIZE = $(if $(findstring --vocab_size,$(FLAGS))$(findstring --flagfile,$(FLAGS)),,--vocab_size=4000)
# $(call quoted,text) is one shell word, whatever the text holds.
quoted = '$(subst ','\'',$(1))'

.PHONY: install demo ui test test-extended lint peers worker-env bench bench-quick bench-defaults

install: .venv/installed

.venv/installed: setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PACKAGES)
	@touch $@

# Your own INPUT has no labels, so its demo ends with the language model.
demo: install
	@rm -rf $(call quoted,$(OUT)/model) $(call quoted,$(OUT)/classifier)
ifndef INPUT
	@echo 'The sample is put together from model-written phrases, so its scores only show the steps.'
	@echo 'For your own posts: make demo INPUT=your-posts'
	@$(BIN)/python -m configs.samples.write_demo $(call quoted,$(SAMPLE))
endif
	$(BIN)/rondine-prepare --input=$(call quoted,$(or $(INPUT),$(SAMPLE)/posts.csv)) --output=$(call quoted,$(OUT)/data) \
		--overwrite $(VOCAB_SIZE) $(if $(INPUT),,--exclude=$(call quoted,$(SAMPLE)/test.csv)) $(FLAGS)
	$(BIN)/rondine-train --data=$(call quoted,$(OUT)/data) --model=bert-tiny --model_dir=$(call quoted,$(OUT)/model) --num_train_steps=$(STEPS)
	$(BIN)/rondine-predict --model_dir=$(call quoted,$(OUT)/model) --text=$(call quoted,$(TEXT))
ifndef INPUT
	$(BIN)/rondine-finetune --init_checkpoint=$(call quoted,$(OUT)/model) --model_dir=$(call quoted,$(OUT)/classifier) \
		--train_file=$(call quoted,$(SAMPLE)/train.csv) --test_file=$(call quoted,$(SAMPLE)/test.csv)
	$(BIN)/rondine-predict --model_dir=$(call quoted,$(OUT)/classifier) --input=$(call quoted,$(SAMPLE)/posts.csv) \
		--output=$(call quoted,$(OUT)/labelled.csv) --overwrite
	@echo $(call quoted,Open $(OUT)/data/report.html and $(OUT)/labelled.csv. The README has the recipe for real posts.)
endif

ui: install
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
	$(BIN)/python -m benchmarks.cores $(FLAGS)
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
	$(BIN)/python -m benchmarks.cores $(FLAGS)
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
