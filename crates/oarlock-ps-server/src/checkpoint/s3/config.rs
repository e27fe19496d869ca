//! The `AWS_*` variables and the files in `~/.aws`. No metadata service is ever asked.
//!
//! Errors are the ends of sentences, and hold no value that may be secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use oarlock_base::settings;
use rusty_s3::{Bucket, Credentials, UrlStyle};
use ureq::tls::{PemItem, RootCerts, parse_pem};

/// Where systems keep their root certificates: Debian and Alpine, Red Hat, SUSE, and macOS.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The settings of the profile that `AWS_PROFILE` names. Variables come before them.
pub(super) struct Profile {
    name: String,
    settings: BTreeMap<String, String>,
}

impl Profile {
    pub fn read() -> Result<Profile, String> {
        let name = variable("AWS_PROFILE").unwrap_or("default".into());
        let config = read_file("AWS_CONFIG_FILE", "config")?;
        let credentials = read_file("AWS_SHARED_CREDENTIALS_FILE", "credentials")?;
        let settings = [config, credentials].iter().flat_map(|it| section(it, &name)).collect();
        Ok(Profile { name, settings })
    }

    pub fn bucket(&self, name: &str) -> Result<Bucket, String> {
        let region = self.get(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region");
        let endpoint = self.get(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"], "endpoint_url");
        locate(name, region, endpoint, self.get(&[], "addressing_style").as_deref())
    }

    /// All from the variables or all from the files, since a token belongs to its keys.
    pub fn credentials(&self) -> Result<Credentials, String> {
        let names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
        let found = match names.map(variable) {
            [None, None, _] => names.map(|name| self.get(&[], &name.to_ascii_lowercase())),
            given => given,
        };
        match found {
            [Some(key), Some(secret), None] => Ok(Credentials::new(key, secret)),
            [Some(key), Some(secret), Some(token)] => {
                Ok(Credentials::new_with_token(key, secret, token))
            }
            [Some(_), None, _] => Err(format!("{} is set, but {} is not", names[0], names[1])),
            [None, Some(_), _] => Err(format!("{} is set, but {} is not", names[1], names[0])),
            [None, None, _] => Err(format!(
                "there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for the \
                 server, or put keys under [{}] in ~/.aws/credentials. Roles and SSO are not \
                 supported: `aws configure export-credentials` gives their keys",
                self.name
            )),
        }
    }

    pub fn root_certificates(&self) -> Result<RootCerts, String> {
        let given = self.get(&["AWS_CA_BUNDLE", "SSL_CERT_FILE"], "ca_bundle");
        let system = || SYSTEM_BUNDLES.into_iter().find(|it| Path::new(it).exists());
        let path = given.or_else(|| system().map(String::from)).ok_or(
            "this system has no root certificates. Install ca-certificates, or set AWS_CA_BUNDLE",
        )?;
        let pem = fs::read(&path)
            .map_err(|cause| format!("could not read the certificates in {path}: {cause}"))?;
        let certificates = Vec::from_iter(parse_pem(&pem).map_while(Result::ok).filter_map(|it| {
            if let PemItem::Certificate(certificate) = it { Some(certificate) } else { None }
        }));
        if certificates.is_empty() {
            return Err(format!("{path} has no certificates. Set AWS_CA_BUNDLE to a PEM file"));
        }
        Ok(RootCerts::new_with_certs(&certificates))
    }

    fn get(&self, variables: &[&str], setting: &str) -> Option<String> {
        let given = variables.iter().find_map(|name| variable(name));
        given.or_else(|| self.settings.get(setting).cloned())
    }
}

fn locate(
    name: &str,
    region: Option<String>,
    endpoint: Option<String>,
    style: Option<&str>,
) -> Result<Bucket, String> {
    let region = region.unwrap_or("us-east-1".into());
    if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Err("AWS_REGION must be a region's name, such as eu-west-1".into());
    }
    // Amazon's certificates don't cover a name with dots.
    let fits_host = name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    let style = match style {
        Some("virtual") => UrlStyle::VirtualHost,
        None | Some("auto") if endpoint.is_none() && fits_host => UrlStyle::VirtualHost,
        _ => UrlStyle::Path,
    };
    let country = if region.starts_with("cn-") { ".cn" } else { "" };
    let endpoint = endpoint.unwrap_or(format!("https://s3.{region}.amazonaws.com{country}"));
    let bucket = endpoint.parse().ok().map(|url| Bucket::new(url, style, name.to_owned(), region));
    let why = "AWS_ENDPOINT_URL must be an address such as https://HOST or http://HOST:PORT";
    bucket.and_then(Result::ok).ok_or(why.into())
}

fn variable(name: &str) -> Option<String> {
    settings::variable(name).map(|text| text.trim().into())
}

/// A file that doesn't exist counts as empty.
fn read_file(variable: &str, default_name: &str) -> Result<String, String> {
    let default = || Some(env::home_dir()?.join(".aws").join(default_name));
    let path: PathBuf = settings::folder_variable(variable).or_else(default).unwrap_or_default();
    match fs::read_to_string(&path) {
        // A container's user often may not look into its home.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound || !path.exists() => Ok("".into()),
        outcome => outcome.map_err(|cause| format!("could not read {}: {cause}", path.display())),
    }
}

/// The settings under `[NAME]` or `[profile NAME]`. Nested ones count like the others.
fn section(text: &str, profile: &str) -> Vec<(String, String)> {
    let (mut settings, mut is_inside) = (Vec::new(), false);
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
        if let Some((title, _)) = line.strip_prefix('[').and_then(|it| it.split_once(']')) {
            is_inside = title.trim().trim_start_matches("profile ").trim() == profile;
        } else if let Some((name, value)) = line.split_once('=')
            && is_inside
            && !value.is_empty()
        {
            settings.push((name.trim().to_ascii_lowercase(), value.trim().into()));
        }
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_in_the_host_name_only_where_that_works() {
        let url = |name, region: &str, endpoint: Option<&str>, style| {
            let bucket = locate(name, Some(region.into()), endpoint.map(String::from), style);
            bucket.map_or_else(|why| why, |it| it.base_url().to_string())
        };
        assert_eq!(url("a", "eu-west-1", None, None), "https://a.s3.eu-west-1.amazonaws.com/");
        assert_eq!(url("a.b", "cn-x", None, None), "https://s3.cn-x.amazonaws.com.cn/a.b/");
        assert_eq!(url("a", "x", Some("http://u:p@s.test:9"), None), "http://s.test:9/a/");
        assert_eq!(url("a", "x", Some("https://s.test/"), Some("virtual")), "https://a.s.test/");
        assert!(url("a", "x", Some("s.test:9"), None).contains("http://HOST:PORT"));
        assert!(url("a", "s.test/", None, None).contains("AWS_REGION"));
    }

    #[test]
    fn only_the_named_profile_is_read() {
        let text =
            "[default]\na=1\n[profile b] ; note\r\n# a=2\nKey = x== \ns3 =\n  c = d\n[e]\na=3";
        let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
        assert_eq!(section(text, "b"), [pair("key", "x=="), pair("c", "d")]);
    }
}
