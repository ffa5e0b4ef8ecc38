//! `shellImages`: the images that are known to contain `/bin/sh`.

use wildmatch::WildMatch;

use super::duration::unquote;

/// Docker's official images, and ingress-nginx's controller, whose `/wait-shutdown` runs bash.
pub const DEFAULT_PATTERNS: &str =
    "nginx,httpd,haproxy,php,*/ingress-nginx/controller,*/ingress-nginx/controller-chroot";
/// Docker Hub and its public mirrors.
const DOCKER_HUB_PREFIXES: [&str; 5] =
    ["docker.io/", "index.docker.io/", "registry-1.docker.io/", "mirror.gcr.io/", "public.ecr.aws/docker/"];

/// Patterns in which `*` matches any text. One without a tag matches every tag and digest.
#[derive(Clone, Debug, Default)]
pub struct ShellImages(Vec<WildMatch>);

impl ShellImages {
    /// Parses patterns that commas or whitespace separate.
    pub fn parse(text: &str) -> Self {
        let patterns = text.split(|character: char| character == ',' || character.is_whitespace()).map(unquote);
        let patterns = patterns.filter(|pattern| !pattern.is_empty()).map(strip_docker_hub_prefix);
        Self(patterns.map(WildMatch::new_case_insensitive).collect())
    }

    pub fn matches(&self, image: &str) -> bool {
        let mut names = [image, strip_docker_hub_prefix(image)].into_iter().flat_map(|reference| {
            let tagged = reference.split_once('@').map_or(reference, |(tagged, _)| tagged);
            // A colon before the last slash belongs to the registry's port.
            let repository =
                tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(tagged, |(name, _)| name);
            [reference, tagged, repository]
        });
        names.any(|name| self.0.iter().any(|pattern| pattern.matches(name)))
    }
}

/// Reduces `docker.io/library/nginx` to `nginx`. `docker.io/*` stays as it is, because `*` would match every registry.
fn strip_docker_hub_prefix(reference: &str) -> &str {
    let name = DOCKER_HUB_PREFIXES.iter().find_map(|prefix| reference.strip_prefix(prefix)).unwrap_or(reference);
    Some(name.strip_prefix("library/").unwrap_or(name)).filter(|name| !name.starts_with('*')).unwrap_or(reference)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_patterns_match_official_images_only() {
        let images = ShellImages::parse(DEFAULT_PATTERNS);
        for (image, is_expected) in [
            ("nginx", true),
            ("nginx:1.29-alpine", true),
            ("library/httpd:2.4", true),
            ("docker.io/library/haproxy@sha256:0123", true),
            ("docker.io/php:8-fpm@sha256:0123", true),
            ("public.ecr.aws/docker/library/nginx:stable", true),
            ("registry.k8s.io/ingress-nginx/controller:v1.13.0@sha256:0123", true),
            ("mirror.example:5000/ingress-nginx/controller", true),
            ("cgr.dev/chainguard/nginx", false),
            ("nginx:5000/distroless", false),
            ("nginx/nginx-ingress:5.0", false),
            ("phpmyadmin", false),
            ("", false),
        ] {
            assert_eq!(images.matches(image), is_expected, "{image}");
        }
    }

    #[test]
    fn patterns_match_by_repository_tag_or_wildcard() {
        for (patterns, image, is_expected) in [
            (" 'example.com/team/*' ,\r\n", "example.com/team/web:1", true),
            ("docker.io/library/redis", "redis:8", true),
            ("web:*-debug", "web:1-debug@sha256:0123", true),
            ("web:*-debug", "web:1", false),
            ("docker.io/*", "docker.io/team/web", true),
            ("docker.io/*", "example.com/web", false),
            ("", "nginx", false),
        ] {
            assert_eq!(ShellImages::parse(patterns).matches(image), is_expected, "{patterns:?} {image}");
        }
    }
}
