//! What a conversion tells its user.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ferrogemm::Format;

use super::Conversion;
use super::choice::{UNFIT, UNKNOWN_STACK};
use super::stacks::Family;
use crate::scales::BLOCK;
use crate::written::{Method, experts_of};

/// What a conversion did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// Quantized weights in the result.
    pub quantized: usize,
    /// Those that had another format or other blocks, and so were rounded a second time.
    pub rounded_again: usize,
    /// Those in block FP8 with an axis that is no multiple of 128.
    pub with_partial_blocks: usize,
    /// Whether GPT-2's Conv1D layers are among them, whose weights stay `[K, N]`.
    pub has_conv1d: bool,
    /// Whether unmodified transformers cannot load the experts on a CPU.
    pub experts_need_patch: bool,
    /// How many matrices were left as they were, for each reason.
    pub kept: BTreeMap<&'static str, usize>,
    /// The modules among them that would be quantized if a layout fitted them.
    pub unfit: Vec<String>,
    /// What the source's folder has and the result lacks, such as weights in other files.
    pub not_copied: Vec<PathBuf>,
    /// The size of the new tensors.
    pub bytes: u64,
}

impl Conversion<'_> {
    /// All but what only the writing shows.
    pub(super) fn summary(&self) -> Summary {
        let mut summary =
            Summary { experts_need_patch: self.experts_need_patch(), ..Summary::default() };
        for (source, layer) in self.layers() {
            let is_partial = layer.weight.matrix().iter().any(|size| !size.is_multiple_of(BLOCK));
            summary.quantized += 1;
            summary.rounded_again += usize::from(source.format().is_some() && !layer.is_exact);
            summary.with_partial_blocks +=
                usize::from(layer.weight.format == Format::FP8_BLOCK && is_partial);
            summary.has_conv1d |=
                self.choice.has_conv1d && layer.weight.module().ends_with(".c_attn");
        }
        for (module, &reason) in &self.choice.kept {
            *summary.kept.entry(reason).or_default() += 1;
            summary.unfit.extend([UNFIT, UNKNOWN_STACK].contains(&reason).then(|| module.clone()));
        }
        summary
    }

    /// As transformers 5.17 has it.
    fn experts_need_patch(&self) -> bool {
        let (method, mut kept) = (self.layout.method, self.choice.kept.keys());
        let is_compressed = method == Method::CompressedTensors;
        if self.family == Family::Llama4 {
            // It then expects linear layers, whatever the files have.
            return is_compressed && kept.any(|module| module.ends_with(".experts"));
        }
        let mut experts = self.layers().filter(|(_, layer)| layer.weight.is_expert());
        let is_misread = experts.any(|(source, layer)| {
            let (format, is_linear) = (layer.weight.format, layer.weight.is_linear());
            let is_split = is_linear && source.shape().len() > 2;
            let is_ragged =
                format == Format::FP8_BLOCK && !layer.weight.matrix()[0].is_multiple_of(BLOCK);
            // In joining experts it drops tensor scales and zero points.
            format.takes_tensor_scale()
                || format.has_zero_points()
                || (is_split && (self.family != Family::Joined || is_ragged))
                || (!is_linear && method == Method::Fp8)
        });
        // It also takes all experts to be packed.
        is_misread || (is_compressed && kept.any(|module| experts_of(module).is_some()))
    }
}
