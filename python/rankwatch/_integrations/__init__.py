"""What is behind the callbacks for Hugging Face Trainer and Lightning.

Neither offers a hook between one step's evaluation and the next step's first batch, which is
where a commit belongs, and neither resumes in mid-epoch exactly. So the callbacks wrap a few
methods of the trainer that they are given, and check first that those are there.
"""
