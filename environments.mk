# The environments and downloads that the trainer's extended tests need.

.PHONY: uv preinstall check-macos tpu-env tpu-compiler models test-tpu-env test-large bench-finetune bench-labelling \
	bench-distill bench-shares bench-few-labels

UV := .venv-uv/bin/uv
# uv installs these large wheels in seconds, where pip takes minutes.
$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

uv: $(UV)

# `make install` uses pip, which follows a user's own settings. This leaves it little to do.
preinstall: | $(UV) $(BIN)/python
	$(UV) pip install --quiet --python $(VENV) --compile-bytecode -c constraints.txt -e '.$(EXTRAS)'

# Nothing is run on a Mac, but the pinned versions must have builds for one.
check-macos: | $(UV)
	for version in 3.11 3.12 3.13; do \
		MACOSX_DEPLOYMENT_TARGET=14.0 $(UV) pip compile --quiet setup.py --extra=ui -c constraints.txt \
			--python-version=$$version --python-platform=aarch64-apple-darwin >/dev/null || exit; \
	done

# What a TPU VM has: tensorflow-tpu and no Beam.
tpu-env: .venv-tpu/installed

.venv-tpu/installed: requirements-tpu.txt constraints-tpu.txt setup.py | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv-tpu
	echo $(if $(RONDINE_WITHOUT_LIBTPU),libtpu) >.venv-tpu/excluded.txt
	$(UV) pip install --quiet --python .venv-tpu -c constraints-tpu.txt -r $< pytest hypothesis \
		--excludes .venv-tpu/excluded.txt
	$(UV) pip install --quiet --python .venv-tpu --no-deps -e .
	@touch $@

# JAX carries the TPU compiler, which runs without a TPU.
tpu-compiler: .venv-jax/installed

.venv-jax/installed: | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv-jax
	$(UV) pip install --quiet --python .venv-jax 'jax$(if $(RONDINE_WITHOUT_LIBTPU),,[tpu])==0.10.2'
	@touch $@

# Tests never download, so the models that they read are fetched beforehand.
MODELS := google/bert_uncased_L-2_H-128_A-2 facebook/bart-base distilbert/distilgpt2
# File by file, as transformers does it: a mirror may serve a model's files but not its tree.
download = $(BIN)/python -c "import re, huggingface_hub as hub; [hub.hf_hub_download(name, file.rfilename) \
	for name in '$(1)'.split() for file in hub.model_info(name).siblings \
	if re.fullmatch(r'[^/]*\.(json|txt|model)|model\.safetensors', file.rfilename)]"

models: install
	$(call download,$(MODELS))

# A TPU VM writes no datasets, and lacks what their writer imports, and the oracle for agreement.
test-tpu-env: tpu-env
	.venv-tpu/bin/pytest -q -m 'not extended' tests/trainer --ignore=tests/trainer/web \
		--ignore=tests/trainer/training/test_changing_data.py \
		--ignore=tests/trainer/prediction/test_changing_datasets.py \
		--ignore=tests/trainer/labels/test_agreement.py --ignore=tests/trainer/workflows/shares

BASE_MODELS := google-bert/bert-base-uncased FacebookAI/roberta-base FacebookAI/xlm-roberta-base \
	distilbert/distilbert-base-uncased answerdotai/ModernBERT-base

# Their ids and logits against PyTorch's, each profile's export on 10,000 posts, and bert-base with
# 128,000 pieces through the TPU compiler.
test-large: install peers tpu-compiler
	$(call download,$(BASE_MODELS))
	RONDINE_LARGE=1 $(BIN)/pytest -q -s -k 'base or real_raw' \
		tests/trainer/exchange/test_transformers.py tests/trainer/exchange/test_export.py \
		tests/trainer/training/test_tpu.py

# FLAGS=--task=sentipolc, emotion, irony, offensive, continued or speed.
bench-finetune: install peers
	$(call download,FacebookAI/roberta-base FacebookAI/xlm-roberta-base)
	$(BIN)/python -m benchmarks.finetune $(FLAGS)

bench-labelling: install peers models
	$(call download,FacebookAI/roberta-base)
	for part in speed calls corpus; do $(BIN)/python -m benchmarks.labelling $$part $(FLAGS) || exit; done

bench-shares: install peers
	for part in coverage folds peer million; do $(BIN)/python -m benchmarks.shares $$part || exit; done

bench-few-labels: install peers
	$(call download,sentence-transformers/all-MiniLM-L6-v2)
	$(BIN)/python -m benchmarks.few_labels $(FLAGS)

# FLAGS=--task=emotion or sentipolc.
bench-distill: install peers
	$(call download,FacebookAI/roberta-base FacebookAI/xlm-roberta-base)
	$(BIN)/python -m benchmarks.distilling $(FLAGS)
