use super::*;
use crate::types::text::{clip, first_line, printable};

/// The secret is between « and ».
const LEAKS: &str = r#"
401 for https://user:«hunter2»@host/x?token=«abc»&page=2
postgres://me:«p@ss:w0rd»@db:5432/runs and redis://:«pw»@cache
s3://key:«wJal/K7MD+bPx»@bucket/a@b
git clone https://«0123456789abcdef0123»@github.com/a/b.git
https://«0123456789abcdef0123:x-oauth-basic»@github.com
Max retries exceeded with url: /v1?api_key=«k» (Caused by None)
https://b.s3.invalid/o?X-Amz-Credential=«AK%2F1»&X-Amz-Signature=«9f»&X-Amz-Expires=60
'https://a.blob.invalid/c?sv=2020&amp;sig=«a%3D»'
AccountName=me;AccountKey=«YWJj==»;EndpointSuffix=core
curl https://hooks.slack.com/services/«T0/B0/xyz» -d x
login(token="«letmein»", user="me")
os.environ["WANDB_API_KEY"] = '«0123abcd»'
os.getenv("HF_TOKEN", "«abc123»")
api_key: str = "«abc123»"
fetch(key="«QWERTYUIOPAS»")
{'Authorization': 'Bearer «eyJhbGciOi.J9x1»', "accessToken": "«abcdefg»"}
Authorization: Basic «dXNlcjpwYXNzd29yZA==»
host=db password=«hunter2» user=me
train.py --hf-token «abc123» --db_password=«letmein» --key «QWERTYUIOP» --lr 3
login("«hf_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa»")
"#;

const ORDINARY: &str = r#"
tcp://127.0.0.1:29500/a@b and tcp://[::1]:29500/a@b
ssh://git@github.com:22/a and hf://datasets/a/b@main and https://host/x?page=2&max_tokens=100000
url = f"https://{user}:{password}@host/x?token={token}"
from_pretrained(name, token=args.hf_token, api_key=os.environ["API_KEY"], password=read2())
tokenizer.pad_token = "endoftext"; token = "<|im_end|>"; eos_token_id=128001
sorted(rows, key=lambda row: row[0]); load(key="model.layers.0.self_attn.q_proj.lora_A.weight")
get_object(Key="my-bucket/ckpt-100.pt"); log(key="ImageNet/top1")
KeyError: 'input_ids'; Missing key: encoder.conv2d_3.LayerNorm.bias
unexpected token: 'something', bad token: 128001, forward pass: CUDA_ERROR_ILLEGAL_ADDRESS
rank 0 at train.py:8 in get_token: waiting in all_reduce #4
pass --token together with --password-file /etc/pw, or --token $HF_TOKEN
TOKENIZERS_PARALLELISM=false hf_hub_download_with_a_very_long_name_indeed Basic usage
"#;

#[test]
fn secrets_that_the_text_gives_away_are_masked_and_stay_so() {
    for line in LEAKS.lines() {
        let parts = line.split(['«', '»']).enumerate();
        let expected: String =
            parts.map(|(index, part)| if index % 2 == 0 { part } else { MASK }).collect();
        assert_eq!(mask(&line.replace(['«', '»'], "")), expected);
        assert_eq!(mask(&expected), expected);
    }
}

#[test]
fn ordinary_text_is_left_alone() {
    for line in ORDINARY.lines() {
        assert_eq!(mask(line), line);
    }
}

#[test]
fn a_variable_is_secret_by_its_name_and_its_value() {
    let secret = "HF_TOKEN=letmein PGPASSWORD=p4ss DB_PASS=letmein HF_TOKEN_2=letmein \
        AWS_SECRET_ACCESS_KEY=/abc/def WANDB_API_KEY=abcdef OPENAI_KEY=my-own-phrase \
        SLACK_WEBHOOK_URL=https://chat.invalid/T0a1b2c3d4 npm_config__authToken=abcdef";
    for (name, value) in secret.split(' ').filter_map(|entry| entry.split_once('=')) {
        assert!(in_variable(name, value).contains(&value), "{name}");
    }
    let ordinary = "TOKENIZERS_PARALLELISM=false TOKENIZER=meta-llama/Llama-3 MAX_TOKENS=1000000 \
        HF_HUB_DISABLE_IMPLICIT_TOKEN=true USE_AUTH_TOKEN=1 EOS_TOKEN=endoftext HF_TOKEN= \
        HF_TOKEN_PATH=/run/token PWD=/tmp/a1b2c3d4 OLDPWD=/tmp/a1b2c3d4 SSH_AUTH_SOCK=/tmp/x1y2z3 \
        GOOGLE_APPLICATION_CREDENTIALS=/etc/a1b2c3d4.json METRIC_KEY=validation_loss \
        TOKEN_BUDGET=3000000000 KEYBOARD=a1b2c3d4e5 SECRET_NAME=training";
    for (name, value) in ordinary.split(' ').filter_map(|entry| entry.split_once('=')) {
        assert_eq!(in_variable(name, value), [""; 0], "{name}");
    }
    assert_eq!(in_variable("DATABASE_URL", "postgres://me:hunter2@db"), ["hunter2"]);
}

#[test]
fn a_known_value_is_masked_however_it_is_cut_or_escaped() {
    let key = "-----BEGIN KEY-----\nTUlJRXZRSUJBREFOQmdr\n";
    let variables = [("A_TOKEN", "zebra\\crossing"), ("A_PASSWORD", "zebu42"), ("A_SECRET", key)];
    learn_variables(variables.map(|(name, value)| (name.into(), value.into())));
    assert_eq!(mask(r"xzebra\crossingx 'zebra\\crossing' zebra\cros..."), "x***x '***' ***...");
    assert_eq!(mask("zebu42, zebu421"), "***, zebu421");
    assert_eq!(printable(&format!("bad {key}")), r"bad ***\n");
    assert_eq!(mask(&format!("{key:?}")), r#""***\n***\n""#);
    for most in 0..30 {
        assert!(!clip("a zebra\\crossing ftp://u:zany@h", most).contains('z'));
    }
    assert!(!first_line(&format!("{} ftp://u:zany@h", "x".repeat(289))).contains('z'));
}

#[test]
fn any_text_can_be_masked() {
    let pieces = "://|:|@|/|?|=|&|\"|'| |é|…|token|--key|Bearer|f|(|[|,|a1b2c3d4e5|\n|: str =";
    let pieces: Vec<_> = pieces.split('|').collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let text: String = (0..12).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let masked = mask(&text);
        assert!(masked == text || masked.contains(MASK), "{text}");
    }
}
