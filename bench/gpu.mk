# Measures every GPU target of docs/performance.md, from a bare tree with no network or weights.
# The including Makefile defines PY. Each part writes to a folder of its own under OUT.
# QUICK=1 runs the same commands at tiny sizes, as a check that they run.

OUT ?= results
GPU_TARGET ?= Qwen/Qwen3-8B
GPU_DRAFT ?= Qwen/Qwen3-0.6B
GPU_HEAD ?= z-lab/Qwen3-8B-DFlash-b16
GPU_HYBRID ?= Qwen/Qwen3.5-9B
GPU_MODELS = --target $(GPU_TARGET) --draft $(GPU_DRAFT) --load-format dummy --dtype bfloat16 \
	--target-devices cuda:0 --draft-devices cuda:0
GPU_BENCH = $(PY) -m nebulasd bench
GPU_OUT = --out $(OUT)/$(patsubst gpu-bench-%,%,$@) $(if $(QUICK),--quick)
GPU_END_TO_END = $(GPU_BENCH) throughput $(GPU_MODELS) $(GPU_OUT)
GPU_AUTO = $(GPU_END_TO_END) --systems engine,plain --depth auto --concurrencies 1,2,4,8,32,128,512 --waves 2 \
	--input-len 128 --output-len 256 $(QUICK_SWEEP)

# These go last in a command, where they override its sizes.
ifdef QUICK
QUICK_SIZES = --input-len 8 --output-len 8 --max-draft-batch 4 --max-target-batch 4 --max-num-batched-tokens 32 \
	--device-kv-tokens 1024 --host-kv-tokens 1024
QUICK_SWEEP = $(QUICK_SIZES) --concurrencies 1,4
QUICK_LOAD = $(QUICK_SIZES) --requests 4
endif

GPU_PARTS = attention kernels quantized moe recurrent stages head mtp interference planning auto auto-low auto-zero \
	placements long transformers ray
.PHONY: gpu-parts gpu-bench gpu-throughput $(GPU_PARTS:%=gpu-bench-%)

# One at a time even under -j, since each needs the whole GPU. A failed part does not stop the others.
gpu-bench:
	@failed=; for part in $(GPU_PARTS); do $(MAKE) gpu-bench-$$part || failed="$$failed $$part"; done; \
	test -z "$$failed" || { echo "failed:$$failed" >&2; exit 1; }

gpu-parts:
	@echo $(GPU_PARTS:%=gpu-bench-%) gpu-throughput

gpu-bench-attention:
	$(GPU_BENCH) kernels --only attention $(GPU_OUT)

gpu-bench-kernels:
	$(GPU_BENCH) kernels --only prefill sampling masks transfer fusions $(GPU_OUT)

gpu-bench-quantized:
	$(GPU_BENCH) kernels --only quantized $(GPU_OUT)

gpu-bench-moe:
	$(GPU_BENCH) kernels --only moe $(GPU_OUT)

gpu-bench-recurrent:
	$(GPU_BENCH) kernels --only recurrent $(GPU_OUT)

gpu-bench-stages:
	$(GPU_BENCH) stages $(GPU_MODELS) $(GPU_OUT)

gpu-bench-head:
	$(GPU_BENCH) stages $(GPU_MODELS) --draft $(GPU_HEAD) $(if $(QUICK),,--depths 0,7) $(GPU_OUT)

gpu-bench-mtp:
	$(GPU_BENCH) stages $(GPU_MODELS) --target $(GPU_HYBRID) --draft mtp $(if $(QUICK),,--depths 0,3) $(GPU_OUT)

gpu-bench-interference:
	$(GPU_BENCH) interference $(GPU_MODELS) $(GPU_OUT)

gpu-bench-planning:
	$(GPU_BENCH) planning $(GPU_OUT)

gpu-bench-auto:
	$(GPU_AUTO) --synthetic-acceptance 0.8

gpu-bench-auto-low:
	$(GPU_AUTO) --synthetic-acceptance 0.4

gpu-bench-auto-zero:
	$(GPU_AUTO) --synthetic-acceptance 0

# The context averages 1,024 over a request's life. Two cohorts let `paired` overlap its stages.
gpu-bench-placements:
	$(GPU_END_TO_END) --systems engine,paired,colocated --depth 4 --cohorts 2 --synthetic-acceptance 0.8 \
		--concurrencies 1,8,32,128,512 --input-len 896 --output-len 256 $(QUICK_SWEEP)

gpu-bench-long:
	$(GPU_END_TO_END) --systems engine --depth 4 --synthetic-acceptance 0.8 \
		--concurrencies 1,16,64 --input-len 7936 --output-len 256 $(QUICK_SWEEP)

# This part has no synthetic acceptance, since transformers does not support it.
gpu-bench-transformers:
	$(GPU_END_TO_END) --systems engine,generate_batch --requests 256 --input-len 128 --output-len 128 \
		$(QUICK_LOAD)

gpu-bench-ray:
	@if $(PY) -c 'import ray' 2>/dev/null; then \
		$(GPU_END_TO_END) --systems engine,ray --depth 4 --synthetic-acceptance 0.8 \
			--concurrencies 32,256 --waves 2 --input-len 128 --output-len 256 $(QUICK_SWEEP); \
	else echo "Ray over local: not measured, since Ray is not installed"; fi

gpu-throughput:
	$(GPU_END_TO_END) --systems engine --depth 4 --requests 512 --input-len 128 --output-len 128 \
		$(QUICK_LOAD)
