//! Continues a prompt with a Llama or Qwen3 checkpoint: dense or MoE, in 16 bits or block FP8.
//!
//! Every kernel is ferrogemm's, and each token is one replay of a graph, on a GPU or the CPU.
//!
//! ```sh
//! cargo run --release -p generate -- MODEL_FOLDER "The capital of France is"
//! ```

mod config;
mod model;
mod weights;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use ferrogemm::{Buffer, Gpu, Sampler, Stream, bf16, f16};
use ferrogemm_checkpoint::Checkpoint;
use tokenizers::{DecodeOptions, EncodeOptions};

use config::Config;
use model::{Model, PAGE, Step};
use weights::{Half, Weights};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn require(condition: bool, expected: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(format!("this example needs {expected}").into()) }
}

/// Continues a prompt with a Llama or Qwen3 checkpoint.
#[derive(Parser)]
struct Options {
    /// Has config.json, tokenizer.json and weights
    folder: PathBuf,
    prompt: String,
    /// The most to generate
    #[arg(long, default_value_t = 64)]
    tokens: u16,
    /// 0 is greedy
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    #[arg(long, default_value_t = 0)]
    seed: i64,
}

/// Appends to `text`, which starts as the prompt.
fn generate<T: Half>(
    options: &Options,
    checkpoint: &Checkpoint,
    text: &mut Vec<u32>,
) -> Result<()> {
    let config = Config::read(&options.folder.join("config.json"))?;
    let stream = if Gpu::count() > 0 { Gpu::open(0)?.new_stream()? } else { Stream::cpu() };
    let weights = Weights::<T>::load(&stream, &config, checkpoint)?;
    let (vocabulary, longest) = (weights.vocabulary, text.len() + usize::from(options.tokens));
    require(!text.is_empty(), "a prompt of at least one token")?;
    require(text.iter().all(|&id| (id as usize) < vocabulary), "a tokenizer that suits the model")?;
    let mut model = Model::new(&stream, &config, weights, longest.div_ceil(PAGE))?;
    let mut state = stream.upload(&[options.seed, 0])?;

    let [mut prefill, mut decode] = [model.step(&stream, text.len())?, model.step(&stream, 1)?];
    let mut drawn = stream.zeros(1)?;
    let mut run = |stream: &Stream, step: &mut Step<T>, drawn: &mut Buffer<i32>| {
        let sampler =
            Sampler::logits(model.forward(stream, step)?).temperature(options.temperature);
        sampler.run(stream, state.tensor_mut(&[1, 2])?, drawn.tensor_mut(&[1])?)
    };
    prefill.set(&stream, text, 0)?;
    run(&stream, &mut prefill, &mut drawn)?;
    let mut graph = stream.capture(|stream| run(stream, &mut decode, &mut drawn))?;

    while text.len() < longest {
        let token = stream.download(&drawn)?[0] as u32;
        if config.end_tokens.contains(&token) {
            break;
        }
        text.push(token);
        if text.len() < longest {
            decode.set(&stream, text, text.len() - 1)?;
            graph.replay()?;
        }
    }
    Ok(())
}

fn continuation(options: &Options) -> Result<String> {
    let tokenizer = tokenizers::from_file(options.folder.join("tokenizer.json"))?;
    let encoded = tokenizer.encode(&*options.prompt, &EncodeOptions::default()).wait()?;
    let mut text = encoded[0].ids().to_vec();
    let checkpoint = Checkpoint::open(&options.folder)?;
    match checkpoint.get("model.embed_tokens.weight").map(|entry| entry.dtype()) {
        Some("float16") => generate::<f16>(options, &checkpoint, &mut text)?,
        _ => generate::<bf16>(options, &checkpoint, &mut text)?,
    }
    tokenizer.decode(&text, &DecodeOptions::default())
}

fn main() -> ExitCode {
    match continuation(&Options::parse()) {
        Ok(text) => println!("{text}"),
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
