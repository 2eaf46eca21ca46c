//! A layer's experts where a file has them as two stacks, and the forms that other tools read.

use ferrogemm::Format;

use super::layer::{Bias, Cut, Layer};
use crate::scales::BLOCK;
use crate::{Checkpoint, Entry, json};

/// The ends of the names of the gates and ups, and of the downs, after that of their parent.
const NAMES: [[&str; 2]; 2] = [
    ["experts.gate_up_proj", "experts.down_proj"],
    // Granite's files have other names for what transformers loads as `experts`.
    ["input_linear.weight", "output_linear.weight"],
];
const GRANITE_PARENT: &str = "block_sparse_moe.";
/// The model types whose experts transformers 5.17 joins from `gate_proj`, `up_proj` and `down_proj`.
const JOINED: [&str; 34] = [
    "afmoe",
    "axk1",
    "axk2",
    "cohere2_moe",
    "deepseek_ocr2",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "dots1",
    "ernie4_5_moe",
    "exaone_moe",
    "flex_olmo",
    "glm4_moe",
    "glm4_moe_lite",
    "glm4v_moe",
    "glm5_next",
    "glm_moe_dsa",
    "hunyuan_v1_moe",
    "hy_v3",
    "jamba",
    "kimi_k25",
    "laguna",
    "longcat_flash",
    "mellum",
    "mimo_v2_flash",
    "olmoe",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_omni_moe",
    "qwen3_omni_moe_thinker",
    "qwen4_exp_text",
    "solar_open",
];

/// How a kind of model keeps its experts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    /// Gates and ups alternate, and there are biases.
    GptOss,
    /// Read as linear layers, but only under compressed-tensors.
    Llama4,
    /// Read as linear layers in any layout.
    Joined,
    /// Read only as stacks.
    Stacked,
}

impl Family {
    pub fn of(config: &json::Object) -> Self {
        let types = [json::model_field(config, "model_type"), config.get("model_type")];
        let known = types.into_iter().flatten().find_map(|name| match name.as_str()? {
            "gpt_oss" => Some(Self::GptOss),
            "llama4" | "llama4_text" => Some(Self::Llama4),
            name => JOINED.contains(&name).then_some(Self::Joined),
        });
        known.unwrap_or(Self::Stacked)
    }
}

pub(super) struct Experts<'a> {
    /// As transformers names it.
    pub module: String,
    /// The gates with the ups, and the downs.
    pub stacks: [&'a Entry; 2],
    biases: Vec<&'a Entry>,
    family: Family,
    /// Whether the stacks are `[E, K, N]`.
    is_transposed: bool,
    pub count: usize,
    hidden: usize,
    width: usize,
}

/// Which of a fused stack's rows a layer has.
struct Projection {
    name: &'static str,
    stack: usize,
    first_row: usize,
    step: usize,
    shape: [usize; 2],
}

impl<'a> Experts<'a> {
    /// The experts whose gates and ups are `first`, unless their layout cannot be told.
    pub fn find(checkpoint: &'a Checkpoint, first: &'a Entry, family: Family) -> Option<Self> {
        let [usual, granite] =
            NAMES.map(|[own, other]| Some((first.name().strip_suffix(own)?, other)));
        let usual = usual.filter(|(parent, _)| parent.is_empty() || parent.ends_with('.'));
        let (parent, other) =
            usual.or(granite.filter(|(parent, _)| parent.ends_with(GRANITE_PARENT)))?;
        let stacks = [first, checkpoint.get(&format!("{parent}{other}"))?];
        let [fused, down] = stacks.map(|stack| <[usize; 3]>::try_from(stack.weight_shape()).ok());
        let (fused, down @ [count, rows, cols]) = (fused?, down?);
        // No two stacks fit both ways.
        let (is_transposed, hidden, width) = match fused {
            _ if down.contains(&0) => return None,
            _ if fused == [count, 2 * cols, rows] => (false, rows, cols),
            _ if fused == [count, cols, 2 * rows] => (true, cols, rows),
            _ => return None,
        };
        let biases =
            stacks.iter().filter_map(|stack| checkpoint.get(&format!("{}_bias", stack.name())));
        let biases = Vec::from_iter(biases);
        let bias_shapes = [[count, 2 * width], [count, hidden]];
        let has_known_biases = match family {
            Family::GptOss => biases.iter().map(|bias| bias.shape()).eq(&bias_shapes),
            _ => biases.is_empty(),
        };
        let holds_numbers =
            |entry: &&Entry| entry.stored.dtype.is_wide_float() || entry.format().is_some();
        let is_plain = |entry: &&Entry| entry.format().is_none();
        let module = format!("{parent}experts");
        (has_known_biases && biases.iter().all(is_plain) && stacks.iter().all(holds_numbers))
            .then_some(Self { module, stacks, biases, family, is_transposed, count, hidden, width })
    }

    /// The K of each stack.
    pub fn depths(&self) -> [usize; 2] {
        [self.hidden, self.width]
    }

    /// The names that a pattern may pick these experts by.
    pub fn aliases(&self) -> Vec<String> {
        let ends = ["", ".gate_up_proj", ".gate_proj", ".up_proj", ".down_proj"];
        ends.map(|end| format!("{}{end}", self.module)).into()
    }

    /// Whether they stay stacks in this format, as their publishers' own files have them.
    pub fn stay_stacked(&self, format: Format) -> bool {
        match self.family {
            Family::GptOss => format == Format::MXFP4,
            Family::Stacked => format == Format::FP8_BLOCK,
            Family::Llama4 | Family::Joined => false,
        }
    }

    /// Whether transformers joins them again from block FP8, on any device.
    pub fn split_plainly(&self) -> bool {
        self.family == Family::Joined && self.depths().iter().all(|size| size.is_multiple_of(BLOCK))
    }

    /// What each of the two stacks becomes.
    pub fn layers(&self, format: Format) -> [Vec<Layer>; 2] {
        [0, 1].map(|index| {
            let source = self.stacks[index];
            let cut = |matrices, first_row, step| Cut {
                matrices,
                is_transposed: self.is_transposed,
                first_row,
                step,
            };
            if !self.stay_stacked(format) {
                let layer = |(expert, part): (usize, Projection)| {
                    let name = format!("{}.{expert}.{}.weight", self.module, part.name);
                    let cut = cut(expert..expert + 1, part.first_row, part.step);
                    Layer::new(source, name, part.shape.into(), cut, format)
                };
                self.projections(index).map(layer).collect()
            } else if format == Format::FP8_BLOCK {
                // Square blocks are the same either way round.
                vec![Layer::whole(source, format)]
            } else {
                let shape =
                    vec![self.count, [2 * self.width, self.hidden][index], self.depths()[index]];
                vec![Layer::new(
                    source,
                    source.name().into(),
                    shape,
                    cut(0..self.count, 0, 1),
                    format,
                )]
            }
        })
    }

    /// What each stack of biases becomes when the experts are written one by one.
    pub fn split_biases(&self) -> impl Iterator<Item = (&'a Entry, Vec<Bias>)> {
        self.biases.iter().enumerate().map(|(index, &source)| {
            let length = source.shape()[1];
            let bias = |(expert, part): (usize, Projection)| Bias {
                name: format!("{}.{expert}.{}.bias", self.module, part.name),
                elements: (expert * length + part.first_row..(expert + 1) * length)
                    .step_by(part.step),
            };
            (source, self.projections(index).map(bias).collect())
        })
    }

    fn projections(&self, stack: usize) -> impl Iterator<Item = (usize, Projection)> {
        let (hidden, width) = (self.hidden, self.width);
        let (first_up, step) = if self.family == Family::GptOss { (1, 2) } else { (width, 1) };
        (0..self.count).flat_map(move |expert| {
            let all = [
                Projection {
                    name: "gate_proj",
                    stack: 0,
                    first_row: 0,
                    step,
                    shape: [width, hidden],
                },
                Projection {
                    name: "up_proj",
                    stack: 0,
                    first_row: first_up,
                    step,
                    shape: [width, hidden],
                },
                Projection {
                    name: "down_proj",
                    stack: 1,
                    first_row: 0,
                    step: 1,
                    shape: [hidden, width],
                },
            ];
            all.into_iter().filter(move |part| part.stack == stack).map(move |part| (expert, part))
        })
    }
}
