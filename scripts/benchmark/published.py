"""The runs behind the docs' tables and plots, and the contenders of each."""

_SWEEP = "default budget,Megatron,TE,quack,Liger"
_ALL = f"{_SWEEP},sampled,FP8,CCE,verl,PyTorch"

RUNS = {
    "losses:small": "*",
    "losses:large": "*",
    "distillation:A": "forward_kl,reverse_kl,jsd,total_variation,top 64,Liger*",
    "options:B": "softcap",
    "A": _ALL,
    "B": _ALL,
    "C": _ALL,
    "D": f"{_ALL},256 MiB budget",
    "E": _ALL,
    "rl:A": "log-probs + entropy,verl",
    "rl_forward:A": "*",
    "512x4096x128256": _SWEEP,
    "2048x4096x128256": _SWEEP,
    "sampled:A": "K=128 into main_grad,K=128 Zipf,K=256,CCE Zipf",
    "masked:A": "50% masked,unmasked in Megatron,50% loss_mask in Megatron",
    "sampled_losses:A": "log-probs + entropy,*teacher",
    "mtp_kl:F": "*",
    "offline:A": "*",
    "host:tiny": "*",  # last, since its profiler slows the launches that follow
}
