//! Fashion-MNIST, from its four gzipped IDX files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use flate2::read::GzDecoder;

pub const DEBIAN_FOLDER: &str = "/usr/share/datasets/fashion-mnist";
pub const PIXELS: usize = 28 * 28;
pub const CLASSES: usize = 10;

const CURE: &str =
    "run `apt-get install --reinstall dataset-fashion-mnist`, or name a folder with its .gz files";

pub struct Data {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl Data {
    /// `part` is "train" or "t10k".
    pub fn load(folder: &Path, part: &str) -> Result<Data> {
        let read = |name: &str, item_shape: &[u32]| {
            let path = folder.join(format!("{part}-{name}-ubyte.gz"));
            read_idx(&path, item_shape)
                .with_context(|| format!("{} is missing or damaged: {CURE}", path.display()))
        };
        let (pixels, labels) = (read("images-idx3", &[28, 28])?, read("labels-idx1", &[])?);
        ensure!(
            pixels.len() == labels.len() * PIXELS && labels.iter().all(|&it| it < CLASSES as u8),
            "the {part} labels in {} don't fit the images: {CURE}",
            folder.display()
        );
        Ok(Data { pixels, labels })
    }

    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// The images at these places, with pixels from 0 to 1, and their labels.
    pub fn select(&self, places: impl Iterator<Item = usize>) -> Result<(Tensor, Tensor)> {
        let (mut pixels, mut labels) = (Vec::new(), Vec::new());
        for place in places {
            let image = &self.pixels[place * PIXELS..][..PIXELS];
            pixels.extend(image.iter().map(|&pixel| f32::from(pixel) / 255.0));
            labels.push(u32::from(self.labels[place]));
        }
        let images = Tensor::from_vec(pixels, (labels.len(), PIXELS), &Device::Cpu)?;
        Ok((images, Tensor::new(labels, &Device::Cpu)?))
    }
}

/// The items of a file. Its header is a word for the type and a word for each dimension.
fn read_idx(path: &Path, item_shape: &[u32]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    GzDecoder::new(File::open(path)?).read_to_end(&mut bytes)?;
    let (header, items) =
        bytes.split_at_checked(8 + 4 * item_shape.len()).context("it has no header")?;
    let count = items.len() as u32 / item_shape.iter().product::<u32>();
    let expected = [&[0x801 + item_shape.len() as u32, count], item_shape].concat();
    let is_expected =
        expected.iter().flat_map(|word| word.to_be_bytes()).eq(header.iter().copied());
    ensure!(is_expected && count > 0, "its header does not fit its contents");
    Ok(items.to_vec())
}
