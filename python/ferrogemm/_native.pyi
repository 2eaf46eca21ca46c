from collections.abc import Callable, Sequence
from typing import Any, Literal, final, overload

import torch
from torch import Tensor
from typing_extensions import TypeAlias

from ._page_table import PageTable

VERSION: str
LOGITS_ROW_STEP: int

# These aliases exist for type checkers only.
Pair: TypeAlias = tuple[Tensor, Tensor] | list[Tensor]
Triple: TypeAlias = tuple[Tensor, Tensor, Tensor]
Stated: TypeAlias = tuple[Tensor, Tensor, Format] | tuple[Tensor, Tensor, Tensor | None, Format]
Operand: TypeAlias = Tensor | Pair | Triple | Stated
Recipe: TypeAlias = Sequence[int] | None
Keys: TypeAlias = tuple[bool, Sequence[Tensor | PageTable | None]]
_CacheLayout: TypeAlias = Literal["NHD", "HND", "MLA", "indexer", "indexer_mxfp8", "indexer_mxfp4"]

@final
class Settings:
    """Choices for the calls that are given this object as `settings=`."""

    def __new__(
        cls,
        *,
        sm_limit: int | None = None,
        dependent_launch: bool = True,
        batch_invariant: bool = False,
        compile_only: bool = False,
        portable: bool = False,
        fast_accumulation: bool = False,
    ) -> Settings: ...
    def _forcing(self, plan: str) -> Settings: ...
    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]: ...
    @property
    def sm_limit(self) -> int | None: ...
    @property
    def dependent_launch(self) -> bool: ...
    @property
    def batch_invariant(self) -> bool: ...
    @property
    def compile_only(self) -> bool: ...
    @property
    def portable(self) -> bool: ...
    @property
    def fast_accumulation(self) -> bool: ...

@final
class Format:
    """How a quantized matrix stands for its numbers. It may end an operand's tuple."""

    def __new__(cls, name: str | Format) -> Format: ...
    @staticmethod
    def of(operand: Operand) -> Format | None:
        """The format that an operand has, stated or inferred, or None for plain floats."""

    @property
    def element(self) -> str: ...
    @property
    def scale(self) -> str: ...
    @property
    def block(self) -> tuple[int | None, int | None]: ...
    @property
    def has_zero_points(self) -> bool: ...
    @property
    def T(self) -> Format: ...  # noqa: N802
    @property
    def _name(self) -> str: ...
    @property
    def _new_types(self) -> list[str]: ...
    @property
    def _packing(self) -> list[int]: ...
    @property
    def _takes_tensor_scale(self) -> bool: ...

@final
class Checkpoint:
    def __new__(cls, paths: Sequence[str], /) -> Checkpoint: ...
    @staticmethod
    def is_known_scheme(text: str, /) -> bool: ...
    def entries(self) -> list[tuple[str, str, list[int], Format | None, list[str], str]]: ...
    def read(self, name: str, /) -> bytearray: ...
    def read_scaling(self, name: str, /) -> list[bytearray]: ...

@final
class Backlog:
    @staticmethod
    def rehearse(
        calls: Callable[[], object], most_tokens: int | None = None, gpu: str | None = None
    ) -> None: ...
    @staticmethod
    def wait() -> None: ...
    @staticmethod
    def kernel_count() -> int: ...

@final
class LayerPattern:
    def __new__(cls, text: str, /) -> LayerPattern: ...
    @staticmethod
    def role(module: str, rows: int, cols: int, /) -> str | None: ...
    def matches(self, module: str, /) -> bool: ...

def stored_layout(
    weights: Sequence[tuple[str, Format, Sequence[int]]], kept: Sequence[str], /
) -> tuple[list[tuple[int, list[tuple[str, str, str, list[int]]]]], str]: ...
def gemm(
    a: Operand,
    b: Operand,
    *,
    out: Tensor | None = None,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Computes `alpha * a @ b + c + bias`, summed in FP32 and rounded once, and returns it."""

def grouped_gemm(
    a: Operand,
    b: Operand,
    *,
    labels: Tensor | None = None,
    offsets: Tensor | None = None,
    ends: Tensor | None = None,
    counts: Tensor | None = None,
    alignment: int | None = None,
    zero_padding: int | None = None,
    expected_rows: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Multiplies each group's rows of `a` by that group's matrix of `b`, and returns the result."""

def k_grouped_gemm(
    a: Operand,
    b: Operand,
    *,
    sizes: Tensor | None = None,
    offsets: Tensor | None = None,
    ends: Tensor | None = None,
    alignment: int | None = None,
    out: Tensor | None = None,
    c: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Computes `a[:, K of g] @ b[K of g, :] + c[g]` for each group, and returns them stacked."""

def einsum(
    expr: str,
    a: Operand,
    b: Operand,
    *,
    out: Tensor | None = None,
    c: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Computes `einsum(expr, a, b) + c`, summed in FP32 and rounded once, and returns it."""

def moe(
    tokens: Operand,
    ids: Tensor,
    weights: Tensor,
    gate_up: Operand,
    down: Operand,
    *,
    first_expert: int = 0,
    total_experts: int | None = None,
    up_first: bool = False,
    clamp: float | None = None,
    activation: Literal["swiglu", "swiglu_oai", "geglu", "geglu_tanh", "relu2", "situ"] = "swiglu",
    situ_betas: tuple[float, float] | None = None,
    activation_format: Literal["token", "mxfp8"] | Format | None = None,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weights_on_input: bool = False,
    shared_gate_up: Operand | None = None,
    shared_down: Operand | None = None,
    shared_weights: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Runs a mixture-of-experts layer, and returns its result."""

def dequantize(
    x: Pair | Triple | Stated,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Multiplies FP8, FP4 or INT4 values by their scales, and returns the result."""

def quantize(
    x: Tensor,
    block: str | Format,
    power_of_two: bool,
    scale_rule: str | None,
    tensor_scale: Tensor | None,
    out: Pair | Triple | None,
    settings: Settings | None,
) -> tuple[Tensor, ...]: ...
def linear(
    x: Tensor | Pair,
    weight: Tensor | Sequence[Tensor | Format | None],
    bias: Tensor | None,
    activation_format: str | Format | None,
    out_dtype: torch.dtype | None,
    settings: Settings | None,
) -> Tensor: ...
def sublayer(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    weight: Operand,
    bias: Tensor | None,
    down: Operand | None,
    settings: Settings | None,
) -> Any: ...
def call_layer(
    layer: torch.nn.Module, args: tuple[object, ...], forward: object
) -> Tensor | None: ...
def run_layer(layer: torch.nn.Module, x: object) -> Tensor | None: ...
def pack_scales(
    sf: Tensor,
    out: Tensor,
    groups: Tensor | None,
    gran_k: int | None,
    alignment: int | None,
    repeated: tuple[int, int] | None,
    settings: Settings,
) -> None: ...
def deep_gemm_quantized_einsum(
    expr: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    sfd: Tensor,
    use_128x4_sfd_layout: bool,
    c: Tensor | None,
    recipe: Recipe,
    settings: Settings,
) -> None: ...
def deep_gemm_einsum(
    expr: str,
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None,
    recipe: Recipe,
    settings: Settings,
) -> None: ...
def deep_gemm_skip_head_mid(
    a: Operand,
    b: Operand,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Recipe,
    settings: Settings,
) -> None: ...
def deep_gemm_prenorm(
    a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None, settings: Settings
) -> None: ...
def deep_gemm_dual_prenorm(
    a: Tensor,
    b: Tensor,
    b2: Tensor,
    d: Tensor,
    d2: Tensor,
    sqr_sum: Tensor,
    num_splits: int | None,
    settings: Settings,
) -> None: ...
def deep_gemm_dense(
    k_is_last: tuple[bool, bool],
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None,
    alpha: float | None,
    recipes: tuple[Recipe, Recipe, Recipe] | None,
    settings: Settings,
) -> None: ...
def deep_gemm_m_grouped(
    form: str,
    k_is_last: bool,
    a: Operand,
    b: Operand,
    d: Tensor,
    layout: Tensor | None,
    alignments: tuple[int, int],
    expected_m: int | None,
    recipes: tuple[Recipe, Recipe, Recipe] | None,
    settings: Settings,
) -> None: ...
def indexer_logits(
    q: Operand,
    weights: Tensor,
    keys: Keys,
    max_keys: int | None,
    fill: bool,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    settings: Settings | None,
) -> Tensor: ...
def indexer_topk(
    q: Operand,
    weights: Tensor,
    keys: Keys,
    k: int,
    physical: bool,
    scratch_bytes: int | None,
    out: Tensor | None,
    settings: Settings | None,
) -> Tensor: ...
def deep_gemm_logits(
    q: Operand,
    weights: Tensor,
    keys: Keys,
    cols: int,
    clean_logits: bool,
    logits_dtype: torch.dtype,
    settings: Settings,
) -> Tensor: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    alignment: Literal["top_left", "bottom_right"] = "top_left",
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
    lse_base2: bool = False,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """The forward pass of torch's `scaled_dot_product_attention`, without masks or dropout."""

@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    alignment: Literal["top_left", "bottom_right"] = "top_left",
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
    lse_base2: bool = False,
    out: Pair | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor]:
    """Also returns each query's FP32 log-sum-exp."""

@overload
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: PageTable,
    *,
    query_offsets: Tensor | None = None,
    layout: Literal["NHD", "HND"] = "NHD",
    is_causal: bool = True,
    scale: float | None = None,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
    lse_base2: bool = False,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Attention over a paged cache, for decoding, speculation, prefill and mixed batches."""

@overload
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: PageTable,
    *,
    query_offsets: Tensor | None = None,
    layout: Literal["NHD", "HND"] = "NHD",
    is_causal: bool = True,
    scale: float | None = None,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
    lse_base2: bool = False,
    out: Pair | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor]:
    """Also returns each query's FP32 log-sum-exp."""

@overload
def mla_attention(
    query: Tensor,
    cache: Tensor,
    page_table: PageTable,
    *,
    scale: float,
    query_rope: Tensor | None = None,
    cache_rope: Tensor | None = None,
    query_offsets: Tensor | None = None,
    is_causal: bool = True,
    cache_scale: float = 1.0,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
    lse_base2: bool = False,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Multi-head latent attention (MLA) with absorbed projections, over a paged cache."""

@overload
def mla_attention(
    query: Tensor,
    cache: Tensor,
    page_table: PageTable,
    *,
    scale: float,
    query_rope: Tensor | None = None,
    cache_rope: Tensor | None = None,
    query_offsets: Tensor | None = None,
    is_causal: bool = True,
    cache_scale: float = 1.0,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
    lse_base2: bool = False,
    out: Pair | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor]:
    """Also returns each query's FP32 log-sum-exp."""

@overload
def sparse_attention(
    query: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    query_rope: Tensor | None = None,
    cache_rope: Tensor | None = None,
    counts: Tensor | None = None,
    cache_scale: float = 1.0,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
    lse_base2: bool = False,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """DeepSeek's sparse attention: `mla_attention` over the keys that each query has chosen."""

@overload
def sparse_attention(
    query: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    query_rope: Tensor | None = None,
    cache_rope: Tensor | None = None,
    counts: Tensor | None = None,
    cache_scale: float = 1.0,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
    lse_base2: bool = False,
    out: Pair | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor]:
    """Also returns each query's FP32 log-sum-exp."""

def attention_tilings(portable: bool, head_size: int) -> list[str]: ...
def moe_step(
    step: str, layer: Sequence[Operand], buffers: Sequence[Tensor], alignment: int, out: Tensor
) -> None: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: None = None,
    offset: float | None = None,
    format: None = None,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Returns `x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last axis."""

@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor,
    offset: float | None = None,
    format: None = None,
    out: tuple[Tensor, Tensor] | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum."""

@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: None = None,
    offset: float | None = None,
    format: str | Format,
    out: tuple[Tensor, Tensor] | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the norm's quantized values and scales."""

@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor,
    offset: float | None = None,
    format: str | Format,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the values and scales of the norm of `x + residual`, and that sum."""

@overload
def activate(
    gate: Tensor,
    up: Tensor,
    activation: str = "swiglu",
    *,
    clamp: float | None = None,
    situ_betas: tuple[float, float] | None = None,
    format: None = None,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Turns each gate and its up into one number."""

@overload
def activate(
    gate: Tensor,
    up: Tensor,
    activation: str = "swiglu",
    *,
    clamp: float | None = None,
    situ_betas: tuple[float, float] | None = None,
    format: str | Format,
    out: tuple[Tensor, Tensor] | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the results' quantized values and scales."""

def rope(
    query: Tensor,
    key: Tensor,
    table: Tensor,
    positions: Tensor,
    *,
    interleaved: bool = False,
    rotate_last: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float | None = None,
    offset: float = 0.0,
    out: tuple[Tensor, Tensor] | None = None,
    settings: Settings | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `query` and `key`, each [tokens, heads, size], turned by their `positions`."""

def append_kv(
    key: Tensor,
    value: Tensor | None,
    cache: Tensor | Sequence[Tensor],
    slots: Tensor,
    *,
    layout: _CacheLayout = "NHD",
    cache_scale: float | tuple[float, float] = 1.0,
    power_of_two: bool = False,
    settings: Settings | None = None,
) -> None:
    """Stores each token's `key` and `value` at its slot of `cache`."""

def rope_append_kv(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    table: Tensor,
    positions: Tensor,
    cache: Tensor | Sequence[Tensor],
    slots: Tensor,
    *,
    interleaved: bool = False,
    rotate_last: bool = False,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    value_weight: Tensor | None = None,
    eps: float | None = None,
    offset: float = 0.0,
    layout: _CacheLayout = "NHD",
    cache_scale: float | tuple[float, float] = 1.0,
    power_of_two: bool = False,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """`rope` and then `append_kv`, in one launch. Returns the query."""

def embedding(
    tokens: Tensor, table: Tensor, *, out: Tensor | None = None, settings: Settings | None = None
) -> Tensor:
    """Returns the row of `table` for each of the `tokens`, or zeros for one outside the table."""

def gated_delta_net(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    states: Tensor | None,
    *,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    a: Tensor | None = None,
    b: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    offsets: Tensor | None = None,
    slots: Tensor | None = None,
    initial_states: Tensor | None = None,
    initial_slots: Tensor | None = None,
    normalize: bool | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor:
    """Returns the gated delta rule's results, and updates `states` in place."""

def call_mlp(
    mlp: torch.nn.Module,
    args: tuple[object, ...],
    forward: object | None,
    layer_forward: object,
    allows_cpu: bool,
) -> Tensor | None: ...
def call_norm(
    norm: torch.nn.Module, args: tuple[object, ...], forward: object, allows_cpu: bool
) -> Tensor | None: ...
def route(
    logits: Tensor,
    top_k: int,
    scores: str,
    bias: Tensor | None,
    groups: int,
    kept_groups: int | None,
    group_top_k: int | None,
    chosen: Tensor | None,
    renormalize: bool,
    scale: float,
    settings: Settings | None,
) -> tuple[Tensor, Tensor]: ...
def sample(
    scores: Tensor,
    state: Tensor | None = None,
    *,
    temperature: float | Tensor | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    joint: bool | None = None,
    probabilities: bool | None = None,
    out: Tensor | None = None,
    settings: Settings | None = None,
) -> Tensor: ...
def deep_gemm_k_grouped(
    is_packed: bool,
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None,
    layout: Tensor | None,
    has_ends: bool,
    alignment: int,
    recipe: Recipe,
    settings: Settings,
) -> None: ...
def run_command(arguments: Sequence[str], site_folder: str, /) -> int: ...
def compile_count() -> int: ...
