#pragma once

#include <array>
#include <string_view>

namespace offsim::vllm {

// The classes of transformers for which vLLM has code that hands its layers to the offloader.
// tests/python/runtimes/test_runtime_logs.py holds this to the registry of the release that was run.
// clang-format off
inline constexpr auto kModels = std::to_array<std::string_view>({
    "AXK1ForCausalLM", "AfmoeForCausalLM", "ApertusForCausalLM", "ArceeForCausalLM",
    "AriaForConditionalGeneration", "AudioFlamingo3ForConditionalGeneration", "BeamForCausalLM",
    "Blip2ForConditionalGeneration", "BloomForCausalLM", "CanaryForConditionalGeneration",
    "Cohere2ForCausalLM", "Cohere2MoeForCausalLM", "Cohere2VisionForConditionalGeneration",
    "CohereAsrForConditionalGeneration", "CohereAsrV2ForConditionalGeneration",
    "CohereCompassForConditionalGeneration", "CohereForCausalLM", "CwmForCausalLM", "DeepseekV2ForCausalLM",
    "DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM", "DeepseekV4ForCausalLM",
    "DiffusionGemmaForBlockDiffusion", "Dots3NoteForCausalLM", "Emu3ForConditionalGeneration",
    "ErgoForCausalLM", "Ernie4_5ForCausalLM", "Ernie4_5_MoeForCausalLM",
    "Ernie4_5_VLMoeForConditionalGeneration", "Exaone4ForCausalLM", "Exaone4_5_ForConditionalGeneration",
    "ExaoneMoeForCausalLM", "FalconForCausalLM", "FalconH1ForCausalLM", "FlexOlmoForCausalLM",
    "FlintForCausalLM", "GPT2LMHeadModel", "GPTBigCodeForCausalLM", "GPTJForCausalLM", "GPTNeoXForCausalLM",
    "Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Gemma3nForCausalLM",
    "Gemma3nForConditionalGeneration", "Gemma4ForCausalLM", "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForConditionalGeneration", "GemmaForCausalLM", "Glm4ForCausalLM", "Glm4MoeForCausalLM",
    "Glm4MoeLiteForCausalLM", "Glm4vForConditionalGeneration", "Glm4vMoeForConditionalGeneration",
    "Glm5NextForConditionalGeneration", "GlmAsrForConditionalGeneration", "GlmForCausalLM",
    "GlmMoeDsaForCausalLM", "GptOssForCausalLM", "Granite4VisionForConditionalGeneration",
    "GraniteDoclingForConditionalGeneration", "GraniteForCausalLM", "GraniteMoeForCausalLM",
    "GraniteMoeHybridForCausalLM", "GraniteMoeSWAForCausalLM", "GraniteMoeSharedForCausalLM",
    "GraniteSWAForCausalLM", "GraniteSpeechForConditionalGeneration", "GteModel", "HYV3ForCausalLM",
    "HYV4ForCausalLM", "HYV4VLForConditionalGeneration", "HunYuanDenseV1ForCausalLM",
    "HunYuanMoEV1ForCausalLM", "HunYuanVLForConditionalGeneration", "HyperCLOVAXForCausalLM",
    "Idefics3ForConditionalGeneration", "InklingForCausalLM", "InklingForConditionalGeneration",
    "InternVLForConditionalGeneration", "Jais2ForCausalLM", "JinaEmbeddingsV3Model", "KimiLinearForCausalLM",
    "Kolibri1ForCausalLM", "LagunaForCausalLM", "Lfm2ForCausalLM", "Lfm2MoeForCausalLM",
    "Lfm2VlForConditionalGeneration", "Lfm3ForCausalLM", "Lfm3VlForConditionalGeneration",
    "Llama4ForCausalLM", "Llama4ForConditionalGeneration", "LlamaForCausalLM", "LlamaModel",
    "LlavaForConditionalGeneration", "LlavaNextForConditionalGeneration",
    "LlavaNextVideoForConditionalGeneration", "LlavaOnevisionForConditionalGeneration",
    "LongcatFlashForCausalLM", "Mamba2ForCausalLM", "MellumForCausalLM", "MiMoV2FlashForCausalLM",
    "MiniCPM3ForCausalLM", "MiniCPMV4_6ForConditionalGeneration", "MiniMaxM2ForCausalLM",
    "MiniMaxM3SparseForConditionalGeneration", "Ministral3ForCausalLM", "Mistral3ForConditionalGeneration",
    "MistralForCausalLM", "MistralModel", "MixtralForCausalLM", "ModernBertDecoderForCausalLM",
    "Molmo2ForConditionalGeneration", "Molmo3ForConditionalGeneration",
    "MossTranscribeDiarizeForConditionalGeneration", "MuseGlimmerForConditionalGeneration",
    "MuseSparkForConditionalGeneration", "Nemotron3_5TranscribeForConditionalGeneration",
    "NemotronForCausalLM", "NemotronHForCausalLM", "NemotronH_Omni_Reasoning_V3", "OPTForCausalLM",
    "Olmo2ForCausalLM", "Olmo3ForCausalLM", "OlmoForCausalLM", "OlmoHybridForCausalLM", "OlmoeForCausalLM",
    "OmniASRForConditionalGeneration", "PaddleOCRVLForConditionalGeneration",
    "PaliGemmaForConditionalGeneration", "Phi3ForCausalLM", "PhiForCausalLM",
    "QianfanOCRForConditionalGeneration", "Qwen2AudioForConditionalGeneration", "Qwen2ForCausalLM",
    "Qwen2Model", "Qwen2MoeForCausalLM", "Qwen2VLForConditionalGeneration",
    "Qwen2_5OmniThinkerForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration",
    "Qwen3ASRForConditionalGeneration", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "Qwen3NextForCausalLM",
    "Qwen3OmniMoeThinkerForConditionalGeneration", "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration", "Qwen4ExpForCausalLM",
    "Qwen4ExpForConditionalGeneration", "Qwen4MoeForConditionalGeneration", "SeedOssForCausalLM",
    "SmolLM3ForCausalLM", "StableLmForCausalLM", "Starcoder2ForCausalLM", "Step3p7ForConditionalGeneration",
    "VaultGemmaForCausalLM", "VibeVoiceAsrForConditionalGeneration", "VoxtralForConditionalGeneration",
    "WhisperForConditionalGeneration", "YoutuForCausalLM"});
// clang-format on

}  // namespace offsim::vllm
