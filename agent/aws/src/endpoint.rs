//! The host of a service: the partition's, unless the SDKs' variables name another.

use model::{Problem, Result, partition};

pub fn host(service: &str, region: &str) -> Result<String> {
    Ok(named(service)?.unwrap_or_else(|| partition::service_host(service, region)))
}

/// With its port, if it has one.
pub fn named(service: &str) -> Result<Option<String>> {
    choose(service, |name| std::env::var(name).ok())
}

fn choose(service: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Option<String>> {
    let ignore = variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS");
    if ignore.is_some_and(|text| text.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    let own = format!("AWS_ENDPOINT_URL_{}", service.trim_start_matches("api.").to_uppercase());
    let set = |name| variable(name).filter(|url| !url.is_empty()).map(|url| (name, url));
    let Some((name, url)) = set(own.as_str()).or_else(|| set("AWS_ENDPOINT_URL")) else {
        return Ok(None);
    };
    let uri = url.parse::<http::Uri>().ok().filter(|uri| {
        uri.scheme_str() == Some("https") && uri.path() == "/" && !url.contains(['@', '?'])
    });
    let host = uri.and_then(|uri| Some(uri.authority()?.as_str().trim_end_matches(":443").into()));
    host.map(Some).ok_or_else(|| {
        Problem::new(
            format!("cannot use {name}"),
            "it is not https:// and a host, and credentials must not travel in the clear",
            "Write it like https://vpce-1.eks.us-west-2.vpce.amazonaws.com, or unset it.",
        )
    })
}

#[cfg(test)]
mod tests {
    fn choose(service: &str, set: &[(&str, &str)]) -> Result<Option<String>, String> {
        let variable =
            |name: &str| set.iter().find(|(key, _)| *key == name).map(|&(_, value)| value.into());
        super::choose(service, variable).map_err(|problem| problem.what)
    }

    #[test]
    fn a_services_own_variable_wins_unless_all_are_ignored() {
        let set =
            [("AWS_ENDPOINT_URL", "https://all:8443/"), ("AWS_ENDPOINT_URL_ECR", "https://own")];
        assert_eq!(choose("api.ecr", &set), Ok(Some("own".into())));
        assert_eq!(choose("eks", &set), Ok(Some("all:8443".into())));
        let ignored = [set[0], ("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "True")];
        assert_eq!(choose("eks", &ignored), Ok(None));
    }

    #[test]
    fn only_a_plain_https_host_is_taken() {
        for url in ["http://a", "a", "https://a/path", "https://user@a", "https://a?b"] {
            let refusal = choose("sts", &[("AWS_ENDPOINT_URL", url)]);
            assert_eq!(refusal, Err("cannot use AWS_ENDPOINT_URL".into()), "{url}");
        }
    }
}
