"""All that the pack takes from ComfyUI's modules and classes, by what cannot work without it.

A function has the parameters that the pack passes or overrides by position, in their order, and then with
`=` those that it passes by name. With `?` a name may be absent, as in other versions.
"""

from enum import Enum


class Feature(Enum):
    """Its value says what the user loses."""

    MODELS = "Stagehand's loaders are refused"
    HOOK_LORAS = "Hook LoRAs are refused for Stagehand's models"
    AUXILIARY = "Stagehand's loaders of ControlNets and other auxiliary models are refused"
    TRACES = "Plans go by ComfyUI's formulas, and slices and bands are off"
    PINNING = "Page-locked memory is off, so streaming is slower"
    TRIALS = "The self-check cannot run its models"


_PATCHER = "comfy.model_patcher.ModelPatcher"
_MANAGEMENT = "comfy.model_management"

RELIED_ON: dict[Feature, dict[str, tuple[str, ...]]] = {
    Feature.MODELS: {
        _PATCHER: (
            "__init__(model, load_device, offload_device, size=)",
            "_load_list()",
            "add_wrapper_with_key(wrapper_type, key, wrapper)",
            "apply_hooks(hooks, force_apply=)",
            "cleanup()",
            "clone()",
            "detach(unpatch_all)",
            "get_additional_models_with_key(key)",
            "get_all_callbacks(call_type)",
            "get_combined_hook_patches(hooks)",
            "get_key_patches()",
            "get_model_object(name)",
            "load(device_to, lowvram_model_memory)",
            "loaded_size()",
            "model_dtype()",
            "model_patches_models()",
            "model_size()",
            "partially_load(device_to, extra_memory)",
            "partially_unload(device_to, memory_to_free)",
            "patch_hooks(hooks)",
            "patch_model(load_weights=)",
            "patch_weight_to_device(key, device_to=)",
            "pre_run()",
            "set_model_compute_dtype(dtype)",
            "unpatch_hooks()",
            "unpatch_model(device_to, unpatch_weights)",
            "use_ejected(skip_and_inject_on_exit_only=)",
        ),
        f"{_PATCHER}()": (
            *(
                "additional_models",
                "attachments",
                "backup",
                "callbacks",
                "current_hooks",
                "force_cast_weights",
            ),
            *("forced_hooks", "hook_mode", "hook_patches", "injections", "is_clip", "load_device", "model"),
            *("model_options", "object_patches", "offload_device", "patches", "patches_uuid"),
            *("weight_wrapper_patches", "wrappers"),
            *("model.current_weight_patches_uuid", "model.device", "model.model_loaded_weight_memory"),
        ),
        "comfy.model_patcher": ("get_key_weight(model, key)", "wipe_lowvram_weight(m)"),
        _MANAGEMENT: (
            "InterruptProcessingException",
            "LoadedModel.__init__(model)",
            "LoadedModel.model_load()",
            "LoadedModel.model_unload(memory_to_free)",
            "cast_to_device(tensor, device, dtype)",
            "current_loaded_models",
            "extra_reserved_memory()",
            "free_memory(memory_required, device, keep_loaded=)",
            "get_free_memory(dev, torch_free_too=)",
            "get_torch_device()",
            "interrupt_current_processing(value)",
            "load_models_gpu(models, memory_required=)",
            "?lora_compute_dtype(device)",
            "minimum_inference_memory()",
            "processing_interrupted()",
            "?reset_cast_buffers()",
            "should_use_bf16(device)",
            "should_use_fp16(device, prioritize_performance=)",
            "soft_empty_cache()",
            "supports_cast(device, dtype)",
            "supports_fp8_compute(device)",
            "text_encoder_device()",
            "text_encoder_dtype(device)",
            "throw_exception_if_processing_interrupted()",
            "unet_dtype(device)",
            "unet_manual_cast(weight_dtype, inference_device, supported_dtypes)",
            "unload_all_models()",
            "vae_device()",
        ),
        "comfy.conds": ("CONDCrossAttn", "CONDRegular._copy_with(cond)"),
        "comfy.sd": (
            "CLIP(target)",
            "CLIP.clone()",
            "CLIP.encode_from_tokens(tokens)",
            "CLIP.encode_from_tokens_scheduled(tokens)",
            "?CLIP.generate(tokens)",
            "CLIP.tokenize(text)",
            "?CLIPType.NEWBIE",
            "CLIPType.STABLE_DIFFUSION",
            "CLIPType.WAN",
            "VAE.__init__(sd=, device=, dtype=, metadata=)",
            "?VAE.clone()",
            "VAE.decode(samples_in)",
            "VAE.decode_tiled(samples, tile_x, tile_t=)",
            "VAE.encode(pixel_samples)",
            "VAE.encode_tiled(pixel_samples, tile_x, tile_t=)",
            "?VAE.prepare_decode(sample_shape, memory_required)",
            "VAE.vae_encode_crop_pixels(pixels)",
            "detect_te_model(sd)",
            "load_diffusion_model_state_dict(sd, model_options, metadata)",
            "load_state_dict_guess_config(sd, output_vae=, output_clip=, output_model=, embedding_directory=,"
            " model_options=, te_model_options=, metadata=)",
            "load_text_encoder_state_dicts(state_dicts, embedding_directory=, clip_type=, model_options=)",
        ),
        "comfy.utils": (
            "ProgressBar.__init__(total)",
            "ProgressBar.update_absolute(value)",
            "?convert_old_quants(state_dict, model_prefix=, metadata=)",
            "get_attr(obj, attr)",
            "set_attr(obj, attr, value)",
            "set_attr_param(obj, attr, value)",
            "state_dict_prefix_replace(state_dict, replace_prefix, filter_keys=)",
        ),
        "comfy.cli_args": ("args",),
        "comfy.controlnet": ("T2IAdapter",),
        "comfy.latent_formats": ("?QwenImage21",),
        "comfy.lora": ("model_lora_keys_clip(model, key_map)", "model_lora_keys_unet(model, key_map)"),
        "comfy.model_base": ("BaseModel.memory_required(input_shape)",),
        "comfy.model_detection": (
            "model_config_from_unet(state_dict, unet_key_prefix, metadata=)",
            "unet_prefix_from_state_dict(state_dict)",
        ),
        "comfy.ops": ("disable_weight_init.Linear",),
        "comfy.patcher_extension": (
            "CallbacksMP.ON_LOAD",
            "WrappersMP.CALC_COND_BATCH",
            "WrappersMP.OUTER_SAMPLE",
        ),
        "comfy.sampler_helpers": ("get_additional_models(conds, dtype)",),
        "comfy.samplers": ("CFGGuider.predict_noise", "KSampler.SAMPLERS", "KSampler.SCHEDULERS"),
        "comfy.sd1_clip": ("SDClipModel",),
        "comfy_api.latest": (
            "ComfyExtension",
            "io",
            "?_io.build_nested_inputs(values, v3_data)",
            "?_io.get_finalized_class_inputs(d, live_inputs)",
        ),
        "comfy_execution.utils": ("get_executing_context()",),
        "execution": ("validate_prompt(prompt_id, prompt, partial_execution_list)",),
        "folder_paths": (
            "annotated_filepath(name)",
            "filter_files_extensions(files, extensions)",
            "folder_names_and_paths",
            "get_filename_list(folder_name)",
            "get_folder_paths(folder_name)",
            "get_full_path(folder_name, filename)",
            "get_input_directory()",
            "get_user_directory()",
            "recursive_search(directory, excluded_dir_names=)",
        ),
        "nodes": ("NODE_CLASS_MAPPINGS", "VAELoader.INPUT_TYPES", "VAELoader.image_taes"),
        "server": ("PromptServer.add_on_prompt_handler(handler)", "PromptServer.instance"),
    },
    Feature.HOOK_LORAS: {
        _PATCHER: (
            "patch_hook_weight_to_device(hooks, combined_patches, key, original_weights, memory_counter)",
        ),
        f"{_PATCHER}()": ("hook_backup",),
        "comfy.hooks": ("EnumHookMode.MinVram",),
    },
    Feature.AUXILIARY: {
        "comfy.clip_vision": ("load_clipvision_from_sd(sd, prefix, convert_keys)",),
        "comfy.controlnet": ("ControlLora", "load_controlnet(ckpt_path)"),
    },
    Feature.TRACES: {
        _MANAGEMENT: ("interrupt_processing_mutex",),
        "comfy.ldm.modules.attention": ("attention_pytorch(q, k, v, heads)",),
        "comfy.ldm.modules.diffusionmodules.model": ("pytorch_attention(q, k, v)",),
        "comfy.lora_convert": ("convert_lora(sd)",),
        "comfy.sample": ("fix_empty_latent_channels(model, latent_image)",),
        "comfy.sampler_helpers": ("convert_cond(cond)",),
        "comfy.samplers": (
            "cond_cat(c_list)",
            "cond_equal_size(c1, c2)",
            "encode_model_conds(model_function, conds, noise, device, prompt_type)",
        ),
        "comfy.utils": (
            "common_upscale(samples, width, height, upscale_method, crop)",
            "get_tiled_scale_steps(width, height, tile_x, tile_y, overlap)",
            "pack_latents(latents)",
        ),
    },
    Feature.PINNING: {
        _MANAGEMENT: (
            "MAX_PINNED_MEMORY",
            "TOTAL_PINNED_MEMORY",
            "?ensure_pin_registerable(size, evict_active=)",
            "pin_memory(tensor)",
            "unpin_memory(tensor)",
        ),
        "comfy.cli_args": ("args.disable_pinned_memory",),
    },
    Feature.TRIALS: {
        "comfy.ldm.wan.model": ("WanModel",),
        "comfy.ldm.wan.vae": ("WanVAE",),
        "comfy.sd": ("load_lora_for_models(model, clip, lora, strength_model, strength_clip)",),
        "execution": (
            "PromptQueue.delete_history_item(id_to_delete)",
            "PromptQueue.get_current_queue_volatile()",
            "PromptQueue.get_history(prompt_id)",
        ),
        "folder_paths": ("get_temp_directory()",),
    },
}
