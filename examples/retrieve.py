"""Retrieve, rerank and answer over a folder of texts, with LangChain and one server.

    pip install langchain-openai
    headstart serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
        cross-encoder/ms-marco-MiniLM-L6-v2
    python examples/retrieve.py --folder FOLDER "A question?"
"""

import argparse
from pathlib import Path

import httpx
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

parser = argparse.ArgumentParser()
parser.add_argument("question", nargs="?", default="When is the museum closed?")
parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "texts")
parser.add_argument("--url", default="http://127.0.0.1:8080/v1")
arguments = parser.parse_args()
question, server = arguments.question, {"base_url": arguments.url, "api_key": "none"}

paragraphs = [
    Document(paragraph.strip(), metadata={"file": path.name})
    for path in sorted(arguments.folder.rglob("*"))
    if path.suffix in (".txt", ".md")
    for paragraph in path.read_text("utf-8").split("\n\n")
    if paragraph.strip()
]

# Retrieve. With its check on, LangChain would send the token ids of OpenAI's tokenizer.
embeddings = OpenAIEmbeddings(
    model="sentence-transformers/all-MiniLM-L6-v2",
    check_embedding_ctx_length=False,
    model_kwargs={"extra_body": {"truncate": True}},
    **server,
)
found = InMemoryVectorStore.from_documents(paragraphs, embeddings).similarity_search(question, k=8)

# Rerank. OpenAI's API has no route for it, so this is Cohere's.
body = {"query": question, "documents": [each.page_content for each in found], "top_n": 1}
(result,) = httpx.post(f"{arguments.url}/rerank", json=body).raise_for_status().json()["results"]
best = found[result["index"]]
print(f"From {best.metadata['file']}, with a score of {result['relevance_score']:.2f}:")

# Answer.
chat = ChatOpenAI(model="HuggingFaceTB/SmolLM2-135M-Instruct", temperature=0, **server)
prompt = f"{best.page_content}\n\nAnswer from the text above, in one sentence. {question}"
for chunk in chat.stream(prompt, max_tokens=60):
    print(chunk.content, end="", flush=True)
print()
