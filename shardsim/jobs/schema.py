"""The keys of a job file."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from shardsim.files.documents import Document, bad_key
from shardsim.files.units import Bytes
from shardsim.planner.request import MAX_DEVICES

Count = Annotated[int, Field(gt=0, lt=2**31)]

# The keys of `model` that each kind takes. Its builder is the module of that name in `kinds/`.
MODEL_KEYS = {
    "lenet": "input_shape classes",
    "mlp": "input_shape classes layers hidden ffn dropout",
    "transformer": "layers hidden heads kv_heads ffn gated_ffn vocab seq tied_embeddings "
    "flash_attention experts top_k capacity_factor dropout",
    "python": "args input_shape input_dtype classes",
    "hf": "seq input_shape",
}


def _key(description: str, default: Any = None, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class ModelSection(Document):
    """What is trained: give one of name, python and hf."""

    name: Literal["lenet", "mlp", "transformer"] | None = _key("A bundled model.")
    python: str | None = _key("Your own model, as FILE.py:FUNCTION.")
    hf: str | None = _key("A Hugging Face model's id or folder.")
    args: dict[str, Any] = _key("Keyword arguments for your function.", {})
    input_shape: list[Count] | None = _key("One row's shape.", max_length=32)
    input_dtype: Literal["float32", "int32", "int64"] = _key("The input's type.", "float32")
    classes: Count | None = _key("Labels lie below this number.")
    layers: Count | None = _key("Repeated blocks.", le=10_000)
    hidden: Count | None = _key("The width between blocks.")
    ffn: Count | None = _key("The width inside a feed-forward block.")
    heads: Count | None = _key("Attention heads.")
    kv_heads: Count | None = _key("Key-value heads; fewer gives grouped-query attention.")
    gated_ffn: bool = _key("True: the Llama family. False: GPT.", False)
    vocab: Count | None = _key("The vocabulary's size.")
    seq: Count | None = _key("Tokens per row.")
    tied_embeddings: bool = _key("The output layer shares the embedding's weights.", True)
    flash_attention: bool = _key("Attention is one fused op.", False)
    experts: Count | None = _key("Experts in each mixture-of-experts layer.")
    top_k: Count | None = _key("Experts per token.")
    capacity_factor: float = _key("An expert's seats per row, over its even share.", 1.25, gt=0)
    dropout: float = _key("The share of activations dropped in training.", 0.0, ge=0, lt=1)

    @property
    def kind(self) -> str:
        return self.name or ("python" if self.python else "hf")

    def given(self, *keys: str) -> dict[str, Any]:
        """Those of `keys` that the job sets, so that a model's own defaults hold for the rest."""
        return self.model_dump(include=set(keys), exclude_unset=True)

    @model_validator(mode="after")
    def _keys_suit_kind(self) -> Self:
        chosen = [key for key in ("name", "python", "hf") if getattr(self, key)]
        if len(chosen) != 1:
            raise ValueError(
                f"give one of name, python and hf, not {' and '.join(chosen) or 'none'}"
            )
        taken = MODEL_KEYS[self.kind].split()
        for key in sorted(self.model_fields_set - {*chosen, *taken}):
            raise bad_key(key, f"a model of kind {self.kind} takes only: {', '.join(taken)}")
        return self


class TrainSection(Document):
    """How it is trained."""

    global_batch: Count = _key("Rows per step, over all devices.", 64)
    steps: Count = _key("Optimizer steps.", 20)
    optimizer: Literal["sgd", "momentum", "adam", "adamw"] = _key("The update rule.", "adam")
    lr: float = _key("The learning rate, which is constant.", 1e-3, ge=0)
    weight_decay: float = _key("Decoupled for adamw, an L2 term for the others.", 0.0, ge=0)
    precision: Literal["fp32", "fp16", "bf16", "fp8"] = _key("The type computed in.", "fp32")
    seed: NonNegativeInt = _key("Seeds the weights, the data order and dropout.", 0)


class ParallelSection(Document):
    """How the work is divided."""

    devices: int = Field(description="The number of devices.", json_schema_extra={"minimum": 1})
    mode: Literal[
        "semi_auto", "auto", "data_parallel", "stand_alone", "semi_auto_parallel", "auto_parallel"
    ] = _key("auto keeps what is given and searches the rest.", "semi_auto")
    strategy: str | None = _key("Per-op strategies: a file, or a name from strategies/.")
    memory_limit: Bytes | None = _key("Per device, such as 70 GiB; by default the cluster's.")
    dp: Count | None = _key("Data-parallel replicas.")
    tp: Count | None = _key("Tensor-parallel ways.")
    pp: Count | None = _key("Pipeline stages.")
    cp: Count | None = _key("Context-parallel ways.")
    ep: Count | None = _key("Expert-parallel ways.")
    micro_batch: Count | None = _key("Rows per replica and micro-batch.")
    schedule: Literal["none", "gpipe", "1f1b", "interleaved-1f1b", "zero-bubble"] | None = _key(
        "The pipeline's schedule."
    )
    interleaving: Count | None = _key("Model chunks per pipeline rank.")
    stage_layers: Literal["even", "balanced"] | list[Count] | None = _key(
        "Layers per chunk: even where they divide, balanced by cost, or listed."
    )
    zero_stage: int | None = _key("1 cuts optimizer state, 2 gradients, 3 weights.", ge=0, le=3)
    sequence_parallel: bool | None = _key("Cut the sequence between tensor-parallel blocks.")
    tp_overlap: bool | None = _key("Overlap tensor-parallel collectives with compute.")
    recompute: Literal["none", "selective", "full"] | None = _key("What the backward pass repeats.")

    @field_validator("devices")
    @classmethod
    def _within_limit(cls, devices: int) -> int:
        if not 1 <= devices <= MAX_DEVICES:
            raise ValueError(f"should be from 1 to {MAX_DEVICES:,}, not {devices:,}")
        return devices

    @field_validator("memory_limit")
    @classmethod
    def _holds_something(cls, limit: int) -> int:
        if limit < 1:
            raise ValueError("should be a size above zero, such as 70 GiB")
        return limit


class DataSection(Document):
    """What it is trained on: give name or path. Left out, inputs are seeded random numbers."""

    name: Literal["mnist"] | None = _key("5,000 MNIST images, from the extra [mnist].")
    path: str | None = _key("An IDX file or a folder of them, or a CSV, NPZ or text file.")
    labels: str | None = _key("The labels of an IDX file, if not named like it.")
    label_column: int | str | None = _key("A CSV's labels: a name, or a number from 0; -1 is last.")
    scale: float | None = _key("Multiplies the inputs. By default, pixels are brought to 0..1.")
    test_fraction: float = _key("Held out, if the files set no test rows apart.", 0.2, ge=0, lt=1)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if not (self.name or self.path):
            raise ValueError("give name or path, or leave data out for random inputs")
        for key in ("path", "labels", "label_column"):
            if self.name and key in self.model_fields_set:
                raise bad_key(key, f"cannot go with data.name ({self.name}); remove one")
        return self


class KillSection(Document):
    """Kill a rank's actor once, to rehearse a recovery."""

    rank: NonNegativeInt = Field(description="Counted from 0.")
    step: Count = Field(description="The step in which it dies, counted from 1.")


class SlowSection(Document):
    """Delay a rank in every step."""

    rank: NonNegativeInt = Field(description="Counted from 0.")
    seconds: float = Field(description="Per step.", ge=0, le=1e6)


class RuntimeSection(Document):
    """Where the emulated devices run."""

    actors: Count | None = _key("Ray actors to pack the devices on; by default one per core.")
    address: str | None = _key("HOST:PORT of a running Ray; by default a private one is started.")
    checkpoint_dir: str | None = _key("Where checkpoints are kept.")
    checkpoint_every: Count = _key("Steps between checkpoints.", 50)
    timeout: float | None = _key("Seconds without progress; by default 60.", ge=1, le=1e6)
    kill: KillSection | None = None
    slow: SlowSection | None = None


class JobFile(Document):
    """A shardsim job."""

    description: str = _key("One line, shown by `shardsim list`.", "")
    model: ModelSection
    train: TrainSection = Field(default_factory=TrainSection)
    parallel: ParallelSection
    cluster: str = _key("The hardware: a file, or a name from cluster/.", "emulated")
    software: str | None = _key("The stack whose efficiency is assumed: a file or a name.")
    data: DataSection | None = None
    runtime: RuntimeSection = Field(default_factory=RuntimeSection)
