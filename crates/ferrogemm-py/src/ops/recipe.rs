//! DeepGEMM's recipes, which state the blocks that the library reads from the scales' shapes.

use ferrogemm::DType;
use pyo3::prelude::*;

use crate::call::{Factor, Names, Object};
use crate::error::{Failure, Result};

/// A call's `recipe`, `recipe_a` and `recipe_b`.
pub type Recipes<'py> = (Option<Object<'py>>, Option<Object<'py>>, Option<Object<'py>>);

/// The values that share one scale: `rows` along M or N, by `k` along K.
#[derive(Clone, Copy)]
pub struct Recipe {
    rows: usize,
    k: usize,
}

impl Recipe {
    /// The blocks of `a` and `b`, from `recipe` or else from `recipe_a` and `recipe_b`.
    pub fn read(
        recipe: Option<&Object<'_>>,
        recipe_a: Option<&Object<'_>>,
        recipe_b: Option<&Object<'_>>,
    ) -> Result<[Self; 2]> {
        let blocks = match (recipe, recipe_a, recipe_b) {
            (None, None, None) => [[1, 128], [128, 128]],
            (Some(recipe), None, None) => {
                let [m, n, k] = sizes("recipe", recipe)?;
                [[m, k], [n, k]]
            }
            (None, Some(a), Some(b)) => [sizes("recipe_a", a)?, sizes("recipe_b", b)?],
            _ => {
                let expected = "either recipe, or both recipe_a and recipe_b";
                return Err(Failure::invalid("recipe", expected, "a mixture"));
            }
        };
        match blocks.iter().find(|block| !matches!(block, [1 | 128, 128])) {
            Some([rows, k]) => Err(Failure::unsupported("recipe", format!("{rows}x{k} blocks"))),
            None => Ok(blocks.map(|[rows, k]| Self { rows, k })),
        }
    }

    /// Checks that an operand's scales follow this recipe along its last two axes.
    pub fn check(self, names: Names, factor: &Factor<'_>, k_is_last: bool) -> Result<()> {
        let Some(scales) = &factor.scales else {
            return Err(Failure::wrong_type(names.values, "a pair (values, scales)", "a tensor"));
        };
        if factor.values.dtype() == DType::U8 {
            return Err(Failure::unsupported(names.values, "packed FP4 values"));
        }
        if scales.dtype() == DType::I32 {
            return Err(Failure::unsupported(names.scales, "packed UE8M0 scales"));
        }
        let block = if k_is_last { [self.rows, self.k] } else { [self.k, self.rows] };
        let Some((groups, &[first, second])) = factor.values.shape().split_last_chunk() else {
            return Ok(()); // The operation refuses the values themselves.
        };
        let counts = [first.div_ceil(block[0]), second.div_ceil(block[1])];
        if scales.shape().strip_prefix(groups) != Some(&counts) {
            let shape = [groups, &counts].concat();
            let expected =
                format!("shape {shape:?} for the recipe's {}x{} blocks", block[0], block[1]);
            return Err(Failure::invalid(
                names.scales,
                expected,
                format!("shape {:?}", scales.shape()),
            ));
        }
        Ok(())
    }
}

fn sizes<const COUNT: usize>(name: &'static str, object: &Object<'_>) -> Result<[usize; COUNT]> {
    match object.extract::<[usize; COUNT]>() {
        Ok(sizes) if !sizes.contains(&0) => Ok(sizes),
        _ => Err(Failure::invalid(
            name,
            format!("{COUNT} positive block sizes"),
            format!("{object:?}"),
        )),
    }
}
