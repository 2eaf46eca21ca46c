//! The forms of attention, and the options that they share.

mod cached;
mod dense;

pub use cached::{mla_attention, paged_attention, sparse_attention};
pub use dense::attention;
use ferrogemm::internals::{AttentionTiling, Operation};
use ferrogemm::{Attention, LatentAttention, PagedAttention, Tensor};
use pyo3::prelude::*;

use crate::call::{Call, Object};
use crate::error::Result;
use crate::options::{Given, count, flag, scalar};

/// For benchmarks: the names of one kernel's plans, for `Settings._forcing`.
#[pyfunction]
pub fn attention_tilings(portable: bool, head_size: u32) -> Vec<String> {
    AttentionTiling::all(portable, head_size).map(|tiling| tiling.to_string()).collect()
}

/// The keywords of every form.
struct Shared<'a, 'py> {
    window: Option<&'a Object<'py>>,
    soft_cap: Option<&'a Object<'py>>,
    sinks: Option<&'a Object<'py>>,
    return_lse: Option<&'a Object<'py>>,
    lse_base2: Option<&'a Object<'py>>,
    out: Option<&'a Object<'py>>,
}

impl<'a, 'py> Shared<'a, 'py> {
    fn run<F: Form<'a>>(self, call: &'a Call<'py>, form: F) -> Result<Object<'py>> {
        let form = form
            .given(count("window", self.window)?, F::WINDOW)
            .given(number("soft_cap", self.soft_cap)?, F::SOFT_CAP)
            .given(call.optional("sinks", self.sinks)?, F::SINKS)
            .given(flag("lse_base2", self.lse_base2)?, F::LSE_BASE2);
        match flag("return_lse", self.return_lse)? {
            Some(true) => call.run(&form, ["out", "lse"], self.out, None),
            _ => call.run(&form, ["out"], self.out, None),
        }
    }
}

/// A builder, and its methods for the shared keywords.
trait Form<'a>: Operation<1> + Operation<2> + Sync + Sized {
    const WINDOW: fn(Self, usize) -> Self;
    const SOFT_CAP: fn(Self, f32) -> Self;
    const SINKS: fn(Self, Tensor<'a>) -> Self;
    const LSE_BASE2: fn(Self, bool) -> Self;
}

macro_rules! forms {
    ($($builder:ident),*) => {$(
        impl<'a> Form<'a> for $builder<'a> {
            const WINDOW: fn(Self, usize) -> Self = Self::window;
            const SOFT_CAP: fn(Self, f32) -> Self = Self::soft_cap;
            const SINKS: fn(Self, Tensor<'a>) -> Self = Self::sinks;
            const LSE_BASE2: fn(Self, bool) -> Self = Self::lse_base2;
        }
    )*};
}

forms!(Attention, PagedAttention, LatentAttention);

fn number(name: &'static str, object: Option<&Object<'_>>) -> Result<Option<f32>> {
    scalar(name, object, "a number")
}
