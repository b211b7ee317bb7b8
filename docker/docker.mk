IMAGE ?= sparsegate
DOCKER ?= docker
unexport MOUNT

.PHONY: image docker-engine

image:
	$(DOCKER) build --file docker/Dockerfile --build-arg EXTRA=$(GPU) --tag $(call quoted,IMAGE) .

docker_paths = $(foreach name,MODEL DATA CONFIG FROM MOUNT,$(if $(value $(name)),$(call quoted,$(name))))

docker-engine: image
ifeq ($(value MODEL),)
	$(error docker-engine needs MODEL=your checkpoint)
else
	@$(if $(value OUT),mkdir -p -- $(call quoted,OUT))
	@DOCKER='$(DOCKER)' bash docker/run.sh $(call quoted,IMAGE) $(docker_paths) $(if $(value OUT),$(call quoted,OUT)) -- \
		build $(build_options) $(model_options) -- $(call quoted,MODEL)
endif
