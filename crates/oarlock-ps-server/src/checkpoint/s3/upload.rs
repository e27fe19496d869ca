//! Uploading a file as an object, which appears whole or not at all.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use rusty_s3::actions::CreateMultipartUpload;

use super::client::{Client, Content, FileRange, Request};
use super::download;
use super::failure::Failure;

/// S3 says "part" for a piece, but here that is a server's file.
const PIECE_BYTES_MIN: u64 = 16 << 20;
const PIECES_MAX: u64 = 10_000;

pub(super) fn upload(client: &Client, key: &str, file: File) -> Result<(), Failure> {
    let (len, file) = (file.metadata().map_err(Failure::lasting)?.len(), Arc::new(file));
    if len <= PIECE_BYTES_MIN {
        let content = || Content::Upload(FileRange(Arc::clone(&file), 0..len));
        let put = client.send(|it, keys| Request::new(&it.put_object(Some(keys), key), content()));
        return put.map(drop);
    }
    let created = client.send(|bucket, keys| {
        Request::new(&bucket.create_multipart_upload(Some(keys), key), Content::Text("".into()))
    })?;
    let created = CreateMultipartUpload::parse_response(&String::from_utf8_lossy(created.body()))
        .map_err(|cause| Failure::lasting(format!("the answer is not S3's: {cause}")))?;
    let id = created.upload_id();
    upload_pieces(client, key, id, &file, len).inspect_err(|_| {
        // Otherwise the pieces are kept, and billed.
        let _ = client.send_once(|bucket, keys| {
            Request::new(&bucket.abort_multipart_upload(Some(keys), key, id), Content::None)
        });
    })
}

fn upload_pieces(
    client: &Client,
    key: &str,
    id: &str,
    file: &Arc<File>,
    len: u64,
) -> Result<(), Failure> {
    let mut tags = Vec::new();
    for (number, piece) in (1..).zip(pieces(len)) {
        let response = client.send(|bucket, keys| {
            let content = Content::Upload(FileRange(Arc::clone(file), piece.clone()));
            Request::new(&bucket.upload_part(Some(keys), key, number, id), content)
        })?;
        let tag = response.headers().get("etag").and_then(|it| it.to_str().ok());
        tags.push(tag.ok_or(Failure::lasting("the answer has no ETag"))?.to_owned());
    }
    let completed = client.send(|bucket, keys| {
        let tags = tags.iter().map(String::as_str);
        let action = bucket.complete_multipart_upload(Some(keys), key, id, tags);
        Request::new(&action, Content::Text(action.clone().body()))
    });
    match completed {
        // If the answer to one attempt was lost, the next finds no such upload.
        Err(_) if download::len(client, key).is_ok_and(|stored| stored == len) => Ok(()),
        outcome => outcome.map(drop),
    }
}

fn pieces(len: u64) -> impl Iterator<Item = Range<u64>> {
    let bytes = len.div_ceil(PIECES_MAX).max(PIECE_BYTES_MIN);
    (0..len).step_by(bytes as usize).map(move |start| start..len.min(start + bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_a_file_of_any_size_within_the_limits_of_s3() {
        for len in [PIECE_BYTES_MIN + 1, PIECE_BYTES_MIN * PIECES_MAX + 1, 5 << 40] {
            let pieces = Vec::from_iter(pieces(len));
            assert!(pieces.len() as u64 <= PIECES_MAX);
            assert!(pieces.windows(2).all(|it| it[0].end == it[1].start));
            assert_eq!((pieces[0].start, pieces[pieces.len() - 1].end), (0, len));
        }
    }
}
