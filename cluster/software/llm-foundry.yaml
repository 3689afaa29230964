format: 1
name: LLM Foundry
fp32_gradients: false
